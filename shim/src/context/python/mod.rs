//! Reads the calling thread's Python frames, without the GIL and without allocating.
//!
//! That is sound because only a thread itself changes its chain of frames, and it is here. Each
//! frame keeps its code object alive, and the names in a code object never change.

pub mod collector;
mod layout;
mod lines;
pub mod objects;
pub mod references;

use std::ffi::{CStr, c_char, c_int};
use std::num::NonZeroUsize;
use std::ops::Range;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize, Ordering};

use memshim_trace::context::MAX_NAME_BYTES;
use memshim_trace::coverage::BlindSpot;

use self::layout::Layout;
use self::objects::{Api, Objects};
use super::torch;
use crate::loader::Library;
use crate::peek::read;
use crate::{image, recording, symbols};

pub struct Python {
    layout: Layout,
    pub api: Api,
    interpreter: Range<usize>,
    code_type: usize,
    this_thread: unsafe extern "C" fn() -> usize,
    finalizing: unsafe extern "C" fn() -> c_int,
    /// Python 3.11.0 frees the variables of a frame before it takes the frame off the stack.
    frames_outlive_variables: bool,
    code_dealloc: unsafe extern "C" fn(usize),
}

static PYTHON: OnceLock<Python> = OnceLock::new();
static IS_FOUND: AtomicBool = AtomicBool::new(false);

/// A frame on the calling thread's stack, or with the GIL on any thread's. It must not be read after the hook has returned.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Frame(NonZeroUsize);

/// The word of a thread's state that changes when Python is called again, and its value.
#[derive(Clone, Copy)]
pub struct Watch(NonZeroUsize, usize);

impl Watch {
    /// # Safety
    /// The thread's state is alive.
    #[inline(always)]
    pub unsafe fn is_still(self) -> bool {
        // SAFETY: the caller's promise.
        unsafe { read::<usize>(self.0.get(), 0) == self.1 }
    }
}

/// Where a frame stands.
#[derive(Clone, Copy, PartialEq, Eq, bytemuck::Zeroable)]
pub struct Position {
    pub code: usize,
    /// The instruction's offset in bytes, which is even, plus one in a generator.
    pub offset: i32,
}

impl Python {
    #[inline(always)]
    pub fn get() -> Option<&'static Self> {
        PYTHON.get()
    }

    /// Looks for an interpreter that the program has loaded since the last call. Call it only from
    /// within the program's own `dlsym`, because it asks the loader to keep that library loaded.
    pub fn attach_if_loaded() {
        static LOADS_SEEN: AtomicU64 = AtomicU64::new(0);
        if IS_FOUND.load(Ordering::Relaxed) || recording::Process::current().is_none() {
            return;
        }
        let loads = image::load_count();
        if LOADS_SEEN.swap(loads, Ordering::Relaxed) == loads {
            return;
        }
        let library = Library::first(|library| library.definition(c"Py_GetVersion").is_some());
        if let Some(is_running) = library.and_then(|library| library.find(c"Py_IsInitialized")) {
            Self::attach();
            // SAFETY: this is the function's declaration, and it may be called at any time.
            if unsafe { is_running.function::<unsafe extern "C" fn() -> c_int>()() } != 0 {
                recording::blind_for_good(BlindSpot::PythonFoundLate);
            }
        }
    }

    /// Looks for an interpreter in the process. It need not have been started yet.
    pub fn attach() {
        let Some(version) = symbols::global(c"Py_GetVersion") else { return };
        if IS_FOUND.swap(true, Ordering::Relaxed) {
            return;
        }
        // SAFETY: this is the function's declaration, and it may be called at any time.
        let version =
            unsafe { CStr::from_ptr(version.function::<extern "C" fn() -> *const c_char>()()) };
        let version = version.to_str().unwrap_or_default();
        let Some(python) = Self::check(version) else {
            recording::blind_for_good(BlindSpot::UnknownPython);
            // The arenas of Python's usual allocator at least show as mappings. mimalloc's do not.
            let allocator = crate::run::variable("PYTHONMALLOC").unwrap_or_default();
            if version.contains("free-threading") || allocator.starts_with(b"mimalloc") {
                recording::blind_for_good(BlindSpot::PythonMemoryUnseen);
            }
            return;
        };
        let slot = (python.code_type + layout::TYPE_DEALLOC) as *mut usize;
        if PYTHON.set(python).is_ok() {
            // Stacks are cached by the address of their code objects, and addresses are reused.
            // SAFETY: the slot is in a type object, which is writable and never moves, and the
            // new function has the same signature and calls the old one.
            unsafe { AtomicUsize::from_ptr(slot) }
                .store(on_code_dealloc as *const () as usize, Ordering::Release);
        }
    }

    fn check(version: &str) -> Option<Self> {
        // SAFETY: every type given is the function's declaration in CPython's headers.
        // `PyCode_Type` is a type object, which is larger than the offsets read in any build; its
        // size is checked before more is trusted.
        unsafe {
            let layout = layout::of(version)?;
            let code_type = symbols::global(c"PyCode_Type")?.0;
            (read::<usize>(code_type, layout::TYPE_BASIC_SIZE) == layout.code_size).then_some(())?;
            let finalizing =
                if layout.minor < 13 { c"_Py_IsFinalizing" } else { c"Py_IsFinalizing" };
            Some(Self {
                layout,
                api: Api::look_up()?,
                interpreter: symbols::extent(c"_PyEval_EvalFrameDefault")?,
                code_type,
                this_thread: symbols::global(c"PyGILState_GetThisThreadState")?.function(),
                finalizing: symbols::global(finalizing)?.function(),
                frames_outlive_variables: version.starts_with("3.11.0"),
                code_dealloc: read::<Option<_>>(code_type, layout::TYPE_DEALLOC)?,
            })
        }
    }

    #[inline(always)]
    pub fn is_finalizing(&self) -> bool {
        // SAFETY: it only reads a flag, and needs no GIL.
        unsafe { (self.finalizing)() != 0 }
    }

    /// The innermost frame. There is none during the teardown, which frees other threads' states.
    #[inline(always)]
    pub fn top_frame(&self) -> Option<Frame> {
        self.watch().map(|(frame, _)| frame)
    }

    /// The innermost frame, and the means to see that it still is.
    #[inline(always)]
    pub fn watch(&self) -> Option<(Frame, Watch)> {
        if self.is_finalizing() {
            return None;
        }
        // SAFETY: the function needs no GIL, and returns null or this thread's live state.
        unsafe {
            let state = NonZeroUsize::new((self.this_thread)())?;
            let word = state.saturating_add(self.layout.thread_frame);
            Some((self.frame_of(state)?, Watch(word, read(word.get(), 0))))
        }
    }

    /// # Safety
    /// `state` is this thread's, or another live thread's while this one has the GIL.
    #[inline(always)]
    unsafe fn frame_of(&self, state: NonZeroUsize) -> Option<Frame> {
        // SAFETY: the caller's promise, and the table's layout.
        unsafe {
            let frame = read::<Option<NonZeroUsize>>(state.get(), self.layout.thread_frame)?;
            match self.layout.cframe_frame {
                Some(offset) => read::<Option<NonZeroUsize>>(frame.get(), offset).map(Frame),
                None => Some(Frame(frame)),
            }
        }
    }

    /// Writes the positions from `top` outwards. Returns how many, and whether that was all.
    #[inline]
    pub fn walk(&self, top: Frame, positions: &mut [Position]) -> (usize, bool) {
        let layout = &self.layout;
        let (mut frame, mut count) = (top.0.get(), 0);
        while frame != 0 {
            // SAFETY: `frame` is a live frame of this thread, laid out as the table says.
            let (position, previous) = unsafe {
                // 3.14 keeps flags in the low bits of a reference.
                let code = read::<usize>(frame, layout.frame_code) & !3;
                let position = match &layout.inline_frames {
                    None => Some(Position {
                        code,
                        offset: read::<i32>(frame, layout.frame_instruction) * 2,
                    }),
                    Some(inline) => {
                        let owner = read::<u8>(frame, inline.frame_owner);
                        let instruction = read::<usize>(frame, layout.frame_instruction);
                        let offset = instruction.wrapping_sub(code + layout.code_size) as i32;
                        let offset = offset | i32::from(owner == layout::OWNED_BY_GENERATOR);
                        (owner < layout::OWNED_BY_INTERPRETER && code != 0)
                            .then_some(Position { code, offset })
                    }
                };
                (position, read(frame, layout.frame_previous))
            };
            if let Some(position) = position {
                let Some(slot) = positions.get_mut(count) else { return (count, false) };
                *slot = position;
                count += 1;
            }
            frame = previous;
        }
        (count, true)
    }

    /// One word for where a live frame of this thread stands, and its caller.
    #[inline(always)]
    fn mark_of(&self, frame: usize, is_inline: bool) -> (usize, usize) {
        let Layout { frame_previous, frame_instruction, frame_code, .. } = self.layout;
        // SAFETY: the frame is alive, and laid out as the table says.
        unsafe {
            let mark = match is_inline {
                true => read::<usize>(frame, frame_instruction),
                false => {
                    read::<usize>(frame, frame_code)
                        ^ (read::<u32>(frame, frame_instruction) as usize) << 44
                }
            };
            (mark, read(frame, frame_previous))
        }
    }

    /// Notes where each frame stands, and returns how many there are, if there is room for all.
    #[inline]
    pub fn mark(&self, top: Frame, marks: &mut [usize]) -> Option<usize> {
        let mut frame = top.0.get();
        marks
            .iter_mut()
            .position(|mark| {
                (*mark, frame) = self.mark_of(frame, self.layout.inline_frames.is_some());
                frame == 0
            })
            .map(|last| last + 1)
    }

    /// Compares the frames with their marks, which takes a fifth of the time of a walk. If the
    /// callers of `top` have not moved, returns the mark of `top`.
    #[inline(always)]
    pub fn top_mark(&self, top: Frame, marks: &[usize]) -> Option<usize> {
        match self.layout.inline_frames {
            Some(_) => self.compare::<true>(top, marks),
            None => self.compare::<false>(top, marks),
        }
    }

    #[inline(always)]
    fn compare<const IS_INLINE: bool>(&self, top: Frame, marks: &[usize]) -> Option<usize> {
        let (top_mark, mut frame) = self.mark_of(top.0.get(), IS_INLINE);
        for known in marks.get(1..)? {
            let mark;
            (mark, frame) = self.mark_of(NonZeroUsize::new(frame)?.get(), IS_INLINE);
            (mark == *known).then_some(())?;
        }
        (frame == 0).then_some(top_mark)
    }

    /// `top` and its callers.
    pub fn frames(&self, top: Option<Frame>) -> impl Iterator<Item = Frame> {
        let previous = self.layout.frame_previous;
        // SAFETY: each is a live frame, laid out as the table says.
        std::iter::successors(top, move |frame| unsafe {
            read::<Option<NonZeroUsize>>(frame.0.get(), previous).map(Frame)
        })
    }

    /// `None` for a frame of the interpreter's own.
    pub fn code_of(&self, frame: Frame) -> Option<usize> {
        let mut position = [Position { code: 0, offset: 0 }];
        self.walk(frame, &mut position);
        // SAFETY: the frame is alive.
        let code = unsafe { read::<usize>(frame.0.get(), self.layout.frame_code) } & !3;
        let [position] = position;
        (code != 0 && position.code == code && self.has_code(position)).then_some(code)
    }

    /// The machine code of the interpreter's loop.
    pub fn interpreter(&self) -> &Range<usize> {
        &self.interpreter
    }

    /// Whether `position`, from the walk in progress, names a code object.
    pub fn has_code(&self, position: Position) -> bool {
        // SAFETY: a frame holds a reference to the object, and every object has a type.
        unsafe { read::<usize>(position.code, layout::OBJECT_TYPE) == self.code_type }
    }

    /// The line of a position that [`Self::has_code`], or `None` for a frame that Python itself
    /// would not show because it is still being set up.
    pub fn line(&self, position: Position) -> Option<u32> {
        let (offset, in_generator) = (position.offset & !1, position.offset & 1 == 1);
        // SAFETY: the code object is alive, and so is its line table, which is a `bytes` object.
        unsafe {
            let inline = self.layout.inline_frames.as_ref().filter(|_| !in_generator);
            if inline.is_some_and(|inline| {
                offset < 2 * read::<i32>(position.code, inline.code_first_traceable)
            }) {
                return None;
            }
            let first_line = read::<i32>(position.code, self.layout.code_first_line);
            let table = read::<usize>(position.code, self.layout.code_line_table);
            let table = std::slice::from_raw_parts(
                (table + layout::BYTES_DATA) as *const u8,
                read(table, layout::SIZE),
            );
            let line = match self.layout.minor {
                _ if offset < 0 => Some(first_line),
                10 => lines::line_in_pairs(table, first_line, offset),
                _ => lines::line_in_locations(table, first_line, offset),
            };
            Some(line.unwrap_or(0).max(0) as u32)
        }
    }

    /// Maps the file, name and qualified name of a live code object.
    pub fn names<T>(&self, code: usize, mut each: impl FnMut(&[u8]) -> T) -> [T; 3] {
        let Layout { code_file, code_name, code_qualified_name, .. } = self.layout;
        let mut buffer = [0; MAX_NAME_BYTES];
        [code_file, code_name, code_qualified_name].map(|field| {
            // SAFETY: the code object is alive, and these three fields are strings.
            each(unsafe { self.text(read(code, field), &mut buffer) })
        })
    }

    /// The end of a string, as the bytes that it would be in a file name.
    ///
    /// # Safety
    /// `string` is a live `str`.
    unsafe fn text<'a>(&self, string: usize, buffer: &'a mut [u8]) -> &'a [u8] {
        // SAFETY: the fields are those of every string. Its state says how wide a character is
        // and where they lie, and only `length` of them are read.
        let characters = unsafe {
            let state = read::<u32>(string, layout::STRING_STATE);
            let (width, compact, ascii) =
                (state as usize >> 2 & 7, state & 32 != 0, state & 64 != 0);
            let data = match (compact, ascii) {
                (true, true) => string + self.layout.ascii_text,
                (true, false) => string + self.layout.other_text,
                (false, _) => read(string, self.layout.other_text),
            };
            let length = if data == 0 { 0 } else { read::<usize>(string, layout::STRING_LENGTH) };
            (0..length).map(move |index| match width {
                1 => u32::from(read::<u8>(data, index)),
                2 => u32::from(read::<u16>(data, index * 2)),
                _ => read::<u32>(data, index * 4),
            })
        };
        let mut start = buffer.len();
        for character in characters.rev() {
            let mut encoded = [0; 4];
            let bytes = match char::from_u32(character) {
                Some(character) => character.encode_utf8(&mut encoded).as_bytes(),
                // A surrogate stands for a byte of a file name that was not UTF-8.
                None => &[character as u8],
            };
            let Some(slot) =
                start.checked_sub(bytes.len()).and_then(|from| buffer.get_mut(from..start))
            else {
                break;
            };
            slot.copy_from_slice(bytes);
            start -= bytes.len();
        }
        buffer.get(start..).unwrap_or_default()
    }
}

unsafe extern "C" fn on_code_dealloc(code: usize) {
    super::table::forget_code(code);
    if let Some(python) = Python::get() {
        static FIRST: AtomicBool = AtomicBool::new(true);
        // SAFETY: objects are freed with the GIL.
        let objects = || unsafe { Objects::get() };
        if FIRST.load(Ordering::Relaxed)
            && let Some(objects) = objects()
        {
            FIRST.store(false, Ordering::Relaxed);
            objects.without_gc(|| collector::locate(objects));
            crate::hooks::pymalloc::install(objects);
        }
        // A module's code dies when its import is done: a moment with the GIL, on whichever thread.
        if !torch::is_attached()
            && let [(true, _), (_, true), _] = python.names(code, |text| {
                (text.windows(6).any(|part| part == b"torch/"), text == b"<module>")
            })
            && let Some(objects) = objects()
        {
            let _errno = crate::errno::Keep::new();
            objects.without_gc(|| torch::attach(objects));
        }
        // SAFETY: Python's own call, passed on to the function that it meant.
        unsafe { (python.code_dealloc)(code) }
    }
}
