//! pprof's `profile.proto`, with what was alive at each peak and at the end.

use std::collections::HashMap;
use std::io::Write;

use prost::Message;

use memshim_analysis::accuracy::signed;
use memshim_analysis::caveats::Warnings;
use memshim_analysis::views::stacks::Stack;
use memshim_analysis::words;

#[derive(Message)]
struct Profile {
    #[prost(message, repeated, tag = "1")]
    sample_types: Vec<ValueType>,
    #[prost(message, repeated, tag = "2")]
    samples: Vec<Sample>,
    #[prost(message, repeated, tag = "4")]
    locations: Vec<Location>,
    #[prost(message, repeated, tag = "5")]
    functions: Vec<Function>,
    #[prost(string, repeated, tag = "6")]
    strings: Vec<String>,
    #[prost(int64, tag = "10")]
    duration_ns: i64,
    #[prost(uint64, repeated, tag = "13")]
    comments: Vec<u64>,
    #[prost(uint64, tag = "14")]
    default_sample_type: u64,
}

/// A sample type. A label's key and value have the same encoding, so this serves for labels too.
#[derive(Message)]
struct ValueType {
    #[prost(uint64, tag = "1")]
    name: u64,
    #[prost(uint64, tag = "2")]
    unit: u64,
}

#[derive(Message)]
struct Sample {
    /// Innermost first.
    #[prost(uint64, repeated, tag = "1")]
    locations: Vec<u64>,
    #[prost(int64, repeated, tag = "2")]
    values: Vec<i64>,
    #[prost(message, repeated, tag = "3")]
    labels: Vec<ValueType>,
}

#[derive(Message)]
struct Location {
    #[prost(uint64, tag = "1")]
    id: u64,
    #[prost(message, optional, tag = "4")]
    line: Option<Line>,
}

#[derive(Message)]
struct Line {
    #[prost(uint64, tag = "1")]
    function: u64,
    #[prost(uint32, tag = "2")]
    line: u32,
}

#[derive(Message)]
struct Function {
    #[prost(uint64, tag = "1")]
    id: u64,
    #[prost(uint64, tag = "2")]
    name: u64,
    #[prost(uint64, tag = "4")]
    file: u64,
}

#[derive(Default)]
struct Builder {
    profile: Profile,
    strings: HashMap<String, u64>,
    functions: HashMap<[u64; 2], u64>,
    locations: HashMap<(u64, u32), u64>,
}

impl Builder {
    fn string(&mut self, text: &str) -> u64 {
        *self.strings.entry(text.into()).or_insert_with(|| {
            self.profile.strings.push(words::clean(text));
            self.profile.strings.len() as u64 - 1
        })
    }

    fn pair(&mut self, name: &str, unit: &str) -> ValueType {
        ValueType { name: self.string(name), unit: self.string(unit) }
    }

    fn location(&mut self, name: &str, file: &str, line: u32) -> u64 {
        let key @ [name, file] = [self.string(name), self.string(file)];
        let (functions, locations) = (&mut self.profile.functions, &mut self.profile.locations);
        let function = *self.functions.entry(key).or_insert_with(|| {
            functions.push(Function { id: functions.len() as u64 + 1, name, file });
            functions.len() as u64
        });
        *self.locations.entry((function, line)).or_insert_with(|| {
            locations.push(Location {
                id: locations.len() as u64 + 1,
                line: Some(Line { function, line }),
            });
            locations.len() as u64
        })
    }
}

pub fn write(peak: &[Stack], end: &[Stack], warnings: &Warnings) -> anyhow::Result<Vec<u8>> {
    let mut builder = Builder::default();
    builder.string("");
    let types = [
        ("peak_objects", "count"),
        ("peak_space", "bytes"),
        ("inuse_objects", "count"),
        ("inuse_space", "bytes"),
    ];
    builder.profile.sample_types = types.map(|(name, unit)| builder.pair(name, unit)).into();
    builder.profile.default_sample_type = builder.string("peak_space");
    builder.profile.duration_ns = signed(warnings.last_event_ns);
    builder.profile.comments =
        words::warnings(warnings).iter().map(|note| builder.string(note)).collect();
    for (first_value, stack) in
        peak.iter().map(|stack| (0, stack)).chain(end.iter().map(|stack| (2, stack)))
    {
        let mut locations =
            Vec::from_iter(super::leaf(stack).map(|name| builder.location(name, "", 0)));
        let frames = stack.place.stack.iter().rev();
        locations.extend(
            frames.map(|frame| builder.location(&frame.qualified_name, &frame.file, frame.line)),
        );
        let mut values = vec![0; types.len()];
        values[first_value] =
            signed(words::blocks(stack.is_sampled, stack.amount.blocks).unwrap_or(0));
        values[first_value + 1] = signed(stack.amount.bytes);
        let mut labels = vec![
            builder.pair("pid", &stack.pid.to_string()),
            builder.pair("pool", &stack.pool.to_string()),
        ];
        labels.extend(stack.is_sampled.then(|| builder.pair("sampled", "yes")));
        builder.profile.samples.push(Sample { locations, values, labels });
    }
    let mut packed = flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::default());
    packed.write_all(&builder.profile.encode_to_vec())?;
    Ok(packed.finish()?)
}
