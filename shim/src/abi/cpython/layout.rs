//! The offsets of the CPython fields that the shim reads, for x86-64 builds with the GIL.
//!
//! The numbers are `offsetof` on the headers of each version, internal ones included.

pub struct Layout {
    pub minor: u32,
    /// In `PyThreadState`: the current frame, or the `_PyCFrame` that has it.
    pub thread_frame: usize,
    /// In `_PyCFrame`: the current frame.
    pub cframe_frame: Option<usize>,
    pub frame_previous: usize,
    pub frame_code: usize,
    pub frame_locals: usize,
    /// A pointer to the instruction; in 3.10 its index, as an `int`.
    pub frame_instruction: usize,
    /// This is `None` in 3.10, whose frames are objects.
    pub inline_frames: Option<InlineFrames>,
    /// `tp_basicsize` of the code type, which is compared with the running interpreter's to check
    /// this layout.
    pub code_size: usize,
    pub code_first_line: usize,
    pub code_line_table: usize,
    pub code_file: usize,
    pub code_name: usize,
    pub code_qualified_name: usize,
    /// The tuples that name a frame's variables, in the order of its slots.
    pub code_variables: &'static [usize],
    /// Where the characters of a compact string start: ASCII, and any other.
    pub ascii_text: usize,
    pub other_text: usize,
}

pub struct InlineFrames {
    pub frame_owner: usize,
    /// `_co_firsttraceable`: a frame that has not come this far is still being set up.
    pub code_first_traceable: usize,
}

pub const OBJECT_TYPE: usize = 8;
pub const SIZE: usize = 16;
pub const BYTES_DATA: usize = 32;
pub const CELL_VALUE: usize = 16;
pub const WEAK_TARGET: usize = 16;
pub const TYPE_NAME: usize = 24;
pub const TYPE_BASIC_SIZE: usize = 32;
pub const TYPE_DEALLOC: usize = 48;
pub const TYPE_ITEM_SIZE: usize = 40;
pub const TYPE_AS_SEQUENCE: usize = 104;
pub const TYPE_TRAVERSE: usize = 184;
pub const TYPE_MEMBERS: usize = 240;
pub const TYPE_BASE: usize = 256;
pub const STRING_HASH: usize = 24;
pub const TYPE_VECTORCALL_OFFSET: usize = 56;
pub const TYPE_FLAGS: usize = 168;
pub const TYPE_DICT: usize = 264;
pub const STRING_LENGTH: usize = 16;
pub const STRING_STATE: usize = 32;

pub const OWNED_BY_GENERATOR: u8 = 1;
/// A frame whose owner is this value or higher is the interpreter's own, and has no Python code.
pub const OWNED_BY_INTERPRETER: u8 = 3;

const V3_10: Layout = Layout {
    minor: 10,
    thread_frame: 24,
    cframe_frame: None,
    frame_previous: 24,
    frame_code: 32,
    frame_locals: 352,
    frame_instruction: 96,
    inline_frames: None,
    code_size: 176,
    code_first_line: 40,
    code_line_table: 120,
    code_file: 104,
    code_name: 112,
    code_qualified_name: 112,
    code_variables: &[72, 88, 80],
    ascii_text: 48,
    other_text: 72,
};

const V3_11: Layout = Layout {
    minor: 11,
    thread_frame: 56,
    cframe_frame: Some(8),
    frame_previous: 48,
    frame_locals: 72,
    frame_instruction: 56,
    inline_frames: Some(InlineFrames { frame_owner: 69, code_first_traceable: 168 }),
    code_size: 184,
    code_first_line: 72,
    code_line_table: 136,
    code_file: 112,
    code_name: 120,
    code_qualified_name: 128,
    code_variables: &[96],
    ..V3_10
};

const V3_12: Layout = Layout {
    minor: 12,
    cframe_frame: Some(0),
    frame_previous: 8,
    frame_code: 0,
    inline_frames: Some(InlineFrames { frame_owner: 70, code_first_traceable: 176 }),
    code_size: 192,
    code_first_line: 68,
    ascii_text: 40,
    other_text: 56,
    ..V3_11
};

const V3_13: Layout = Layout {
    minor: 13,
    thread_frame: 72,
    cframe_frame: None,
    inline_frames: Some(InlineFrames { frame_owner: 70, code_first_traceable: 184 }),
    code_size: 200,
    ..V3_12
};

const V3_14: Layout = Layout {
    minor: 14,
    frame_locals: 80,
    inline_frames: Some(InlineFrames { frame_owner: 74, code_first_traceable: 192 }),
    code_size: 208,
    ..V3_13
};

/// The layout for a `Py_GetVersion()` such as "3.12.1 (main, ...)".
pub fn of(version: &str) -> Option<Layout> {
    let minor = version.strip_prefix("3.")?.split('.').next()?.parse::<u32>().ok()?;
    let mut known = [V3_10, V3_11, V3_12, V3_13, V3_14].into_iter();
    known.find(|layout| layout.minor == minor && !version.contains("free-threading"))
}
