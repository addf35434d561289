//! Which line does a context belong to?
//!
//! A context's *site* is its innermost frame in the user's own code, or its innermost frame of
//! all if it has none there.

use std::fmt::Write;

use memshim_trace::context::{ContextId, Function, Label, NameId};
use memshim_trace::model::Program;
use memshim_trace::origin::is_user_file;

const MODEL_CODE: [&str; 3] = ["/torch/nn/modules/", "/torch/autograd/", "/torch/optim/"];

/// A file and a line. `None` where there is no Python frame.
pub type SiteKey = Option<(NameId, u32)>;

#[derive(Clone, Debug, PartialEq)]
pub struct Frame {
    pub file: String,
    pub line: u32,
    pub function: String,
    pub qualified_name: String,
    /// The line's text when the job ran, for the user's own code.
    pub source: Option<String>,
}

/// Where blocks were allocated.
#[derive(Clone, Debug, Default)]
pub struct Place {
    /// What `--site` takes. Set once all findings are known.
    pub number: usize,
    pub site: Option<Frame>,
    /// Outermost first, as in a traceback.
    pub stack: Vec<Frame>,
    pub outer_frames_left_out: bool,
    pub operator: Option<String>,
}

impl Place {
    /// What tells one site from another.
    pub fn line(&self) -> Option<(&str, u32)> {
        self.site.as_ref().map(|frame| (frame.file.as_str(), frame.line))
    }
}

/// What a context's path from the root amounts to.
#[derive(Clone, Copy, Default)]
pub struct Origin {
    frame: Option<(Function, u32)>,
    is_users: bool,
    /// The file of the outermost frame.
    script: Option<NameId>,
    /// An import is running below the site.
    pub importing: bool,
    /// The blocks' bytes are in another pool too.
    pub backing: bool,
    /// torch is building, moving, running or differentiating a model, or stepping an optimizer.
    pub in_model: bool,
}

impl Origin {
    pub fn key(&self) -> SiteKey {
        self.frame.map(|(function, line)| (function.file, line))
    }
}

pub struct Sites<'a> {
    pub program: &'a Program,
    /// By context.
    origins: Vec<Origin>,
}

impl<'a> Sites<'a> {
    pub fn of(program: &'a Program) -> Self {
        let users: Vec<_> = program.names().iter().map(|name| is_user_file(name)).collect();
        let has = |name: &[u8], part: &str| {
            name.windows(part.len()).any(|window| window == part.as_bytes())
        };
        let is_model_code = |name: &Vec<u8>| MODEL_CODE.iter().any(|folder| has(name, folder));
        let model_code: Vec<_> = program.names().iter().map(is_model_code).collect();
        let mut origins = Vec::with_capacity(program.contexts().len() + 1);
        origins.push(Origin::default());
        for context in program.contexts() {
            let mut origin = origins[context.parent.0 as usize];
            match context.label {
                Label::Frame { function, line } => {
                    let file = program.name(function.file);
                    let is_script = *origin.script.get_or_insert(function.file) == function.file;
                    // `python -c` runs the user's code under a name that generated code has too.
                    let is_users = users.get(function.file.0 as usize) == Some(&true)
                        || (is_script && matches!(file, b"<string>" | b"<stdin>"));
                    if is_users || !origin.is_users {
                        (origin.frame, origin.is_users) = (Some((function, line)), is_users);
                    }
                    origin.in_model |= model_code.get(function.file.0 as usize) == Some(&true);
                    origin.importing =
                        !is_users && (origin.importing || file.starts_with(b"<frozen importlib."));
                }
                Label::Backing => origin.backing = true,
                Label::Operator(_) | Label::FramesLeftOut => {}
            }
            origins.push(origin);
        }
        Self { program, origins }
    }

    pub fn origin(&self, context: ContextId) -> &Origin {
        &self.origins[context.0 as usize]
    }

    pub fn place(&self, context: ContextId) -> Place {
        let site = self.origin(context).frame.map(|(function, line)| self.frame(function, line));
        let mut place = Place { site, ..Place::default() };
        for label in self.program.labels(context) {
            match label {
                Label::Frame { function, line } => place.stack.push(self.frame(function, line)),
                Label::Operator(name) => {
                    let name = self.program.name(name);
                    let node = name.strip_prefix(b"autograd::engine::evaluate_function: ");
                    place.operator = Some(text_of(node.unwrap_or(name)));
                }
                Label::FramesLeftOut => place.outer_frames_left_out = true,
                Label::Backing => {}
            }
        }
        place.stack.reverse();
        place
    }

    fn frame(&self, function: Function, line: u32) -> Frame {
        let text = |name| text_of(self.program.name(name));
        Frame {
            file: text(function.file),
            line,
            function: text(function.name),
            qualified_name: text(function.qualified_name),
            source: self.program.source(function.file, line).map(str::to_owned),
        }
    }
}

/// Bytes that are not UTF-8 become `\xNN`.
pub fn text_of(bytes: &[u8]) -> String {
    let mut text = String::with_capacity(bytes.len());
    for chunk in bytes.utf8_chunks() {
        text.push_str(chunk.valid());
        _ = write!(text, "{}", chunk.invalid().escape_ascii());
    }
    text
}
