//! The small C++ types that torch passes to the functions that the shim hooks.

use std::ffi::{CStr, c_char, c_void};

use memshim_trace::shape::Shape;

use crate::sys::symbols::{self, Lazy};

/// `c10::Device`.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct Device {
    kind: i8,
    index: i8,
}

impl Device {
    pub fn is_cpu(self) -> bool {
        self.kind == 0
    }

    pub fn is_cuda(self) -> bool {
        self.kind == 1
    }

    pub fn index(self) -> Option<u8> {
        self.index.try_into().ok()
    }
}

/// `c10::IntArrayRef`.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct Sizes(*const u64, usize);

impl Sizes {
    /// Returns the shape of a tensor with these sizes and this dtype.
    ///
    /// # Safety
    /// The sizes are the argument of a call that is in progress.
    pub unsafe fn shape(self, dtype: u8) -> Option<Shape> {
        // SAFETY: the pointer leads to that many numbers, and may be null if there are none.
        let sizes = (self.1 > 0).then(|| unsafe { std::slice::from_raw_parts(self.0, self.1) });
        Shape::new(dtype, sizes.unwrap_or_default())
    }
}

/// `c10::SourceLocation`.
#[repr(C)]
pub struct SourceLocation {
    function: usize,
    file: usize,
    line: u32,
}

/// `std::string`. In both C++ ABIs it begins with a pointer to its text. The other fields are those
/// of the newer ABI, which a `cxx11` tag in a function's name fixes.
#[repr(C)]
pub struct CxxString {
    text: *mut c_char,
    length: usize,
    capacity: usize,
}

impl CxxString {
    /// Copies `text` into a block from the `new` whose `delete` the string will call.
    pub fn new(text: &CStr) -> Self {
        unsafe extern "C-unwind" {
            #[link_name = "_Znwm"]
            fn linked_new(size: usize) -> *mut c_void;
        }
        type New = unsafe extern "C-unwind" fn(usize) -> *mut c_void;
        static NEW: Lazy = Lazy::new();
        let (new, length) = (NEW.get(|| symbols::global(c"_Znwm")), text.count_bytes());
        // SAFETY: the mangled name fixes the signature, and the block has room for the final zero.
        unsafe {
            let block =
                new.map_or(linked_new as New, |new| new.function())(length + 1).cast::<c_char>();
            block.copy_from_nonoverlapping(text.as_ptr(), length + 1);
            Self { text: block, length, capacity: length }
        }
    }

    /// Returns the string's text, up to its first zero byte.
    ///
    /// # Safety
    /// `string` is a `std::string` of either ABI, which is not changed during `'a`.
    pub unsafe fn text<'a>(string: *const Self) -> &'a [u8] {
        // SAFETY: only the first field is read, and a string's text ends with a zero.
        unsafe { CStr::from_ptr((*string).text) }.to_bytes()
    }
}
