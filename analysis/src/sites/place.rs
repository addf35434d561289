//! Where in the code blocks were allocated.

use super::work::Phase;

#[derive(Clone, Debug, PartialEq)]
pub struct Frame {
    pub file: String,
    pub line: u32,
    pub function: String,
    pub qualified_name: String,
    /// The line's text when the job ran, for the user's own code.
    pub source: Option<String>,
    /// Whether the file belongs to neither the standard library nor an installed package.
    pub is_users: bool,
    /// The library and the offset in it, for a native frame. If the source line is not known,
    /// `line` is 0 and `file` is the library.
    pub native: Option<(String, u32)>,
}

/// Where blocks were allocated.
#[derive(Clone, Debug, Default)]
pub struct Place {
    pub site: Option<Frame>,
    /// Outermost first, as in a traceback.
    pub stack: Vec<Frame>,
    pub outer_frames_left_out: bool,
    /// The site is that of a sample of the blocks.
    pub is_sampled: bool,
    pub operator: Option<String>,
    pub module: Option<String>,
    pub phase: Option<Phase>,
}

impl Place {
    /// The key that identifies a site: its file and line, or its library and offset.
    pub fn line(&self) -> Option<(&str, u32)> {
        self.site.as_ref().map(|frame| match &frame.native {
            Some((library, offset)) => (library.as_str(), *offset),
            None => (frame.file.as_str(), frame.line),
        })
    }
}
