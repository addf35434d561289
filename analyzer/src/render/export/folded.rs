//! Folded stacks, as flamegraph.pl, inferno and speedscope read them.

use std::collections::BTreeMap;

use memshim_analysis::views::stacks::Stack;
use memshim_analysis::words;

pub fn write(stacks: &[Stack]) -> Vec<u8> {
    let mut lines = BTreeMap::<String, u64>::new();
    for stack in stacks.iter().filter(|stack| stack.amount.bytes > 0) {
        let pool = format!("{}{}", stack.pool, if stack.is_sampled { " (sampled)" } else { "" });
        let frames = stack.place.stack.iter().map(|frame| {
            format!("{} ({})", frame.qualified_name, words::frame(&frame.file, frame))
        });
        let names = [format!("pid {}", stack.pid), pool]
            .into_iter()
            .chain(frames)
            .chain(super::leaf(stack).map(String::from));
        let names: Vec<_> = names.map(|name| words::clean(&name).replace(';', "\\x3b")).collect();
        let bytes = lines.entry(names.join(";")).or_default();
        *bytes = bytes.saturating_add(stack.amount.bytes);
    }
    lines.into_iter().flat_map(|(names, bytes)| format!("{names} {bytes}\n").into_bytes()).collect()
}
