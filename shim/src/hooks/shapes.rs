//! The functions of libtorch that know a tensor's shape before its memory is taken.
//!
//! Each leaves the shape with the thread, where the hook on the allocator finds it.

use std::ffi::CStr;

use memshim_trace::shape::Shape;

use crate::context::torch::tensor::{self, Tensor};
use crate::copier::Direct;
use crate::symbols::{self, Lazy, c_name};
use crate::thread::Thread;

/// `c10::IntArrayRef`.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct Sizes(*const u64, usize);

impl Sizes {
    /// # Safety
    /// They are the caller's argument.
    unsafe fn shape(self, dtype: u8) -> Option<Shape> {
        // SAFETY: the pointer leads to that many numbers, and may be null if there are none.
        let sizes = (self.1 > 0).then(|| unsafe { std::slice::from_raw_parts(self.0, self.1) });
        Shape::new(dtype, sizes.unwrap_or_default())
    }
}

/// Takes the shape away again, also if the call throws or needs no memory.
struct Announced;

impl Announced {
    fn new(shape: Option<Shape>) -> Self {
        Thread::current().next_shape.announce(shape);
        Self
    }
}

impl Drop for Announced {
    fn drop(&mut self) {
        Thread::current().next_shape.announce(None);
    }
}

/// `None` if no library has the function. The caller has then found our definition by a scan-up,
/// and the hook does as little as its signature allows.
///
/// # Safety
/// `F` is the type of the function `name`.
unsafe fn real<F: Copy>(cache: &Lazy, name: &CStr) -> Option<F> {
    // SAFETY: the caller's promise.
    cache.get(|| symbols::other(name)).map(|real| unsafe { real.function() })
}

/// A hook for a function that makes a tensor, which is returned through a hidden first argument.
macro_rules! maker {
    ($hook:ident, $name:expr, ($($before:ident: $before_type:ty),*), ($($after:ident: $after_type:ty),*)) => {
        #[unsafe(export_name = $name)]
        pub unsafe extern "C-unwind" fn $hook(
            result: *mut usize, sizes: Sizes, $($before: $before_type,)* dtype: u8, $($after: $after_type,)*
        ) -> *mut usize {
            type Real = unsafe extern "C-unwind" fn(*mut usize, Sizes, $($before_type,)* u8, $($after_type,)*) -> *mut usize;
            static REAL: Lazy = Lazy::new();
            // SAFETY: the mangled name fixes the signature, and the arguments are the caller's.
            // After the call, `result` has the address of the new tensor.
            unsafe {
                let Some(real) = real::<Real>(&REAL, c_name!($name)) else {
                    result.write(0);
                    return result;
                };
                let shape = sizes.shape(dtype);
                let _announced = Announced::new(shape);
                let returned = real(result, sizes, $($before,)* dtype, $($after,)*);
                if let Some((shape, data)) = shape.zip(Thread::current().next_shape.taken_for()) {
                    tensor::learn(*result, shape, data);
                }
                returned
            }
        }
    };
}

macro_rules! resizer {
    ($hook:ident, $name:expr) => {
        #[unsafe(export_name = $name)]
        pub unsafe extern "C-unwind" fn $hook(
            tensor: *const usize,
            sizes: Sizes,
            format: u16,
        ) -> *const usize {
            type Real = unsafe extern "C-unwind" fn(*const usize, Sizes, u16) -> *const usize;
            static REAL: Lazy = Lazy::new();
            // SAFETY: the mangled name fixes the signature, and the arguments are the caller's. An
            // `at::Tensor` is the address of its `TensorImpl`, which the caller keeps alive.
            unsafe {
                let Some(real) = real::<Real>(&REAL, c_name!($name)) else { return tensor };
                let memory = &mut Direct::new();
                let dtype = Tensor::at(*tensor, memory).and_then(|tensor| tensor.dtype(memory));
                let _announced = Announced::new(dtype.and_then(|dtype| sizes.shape(dtype)));
                real(tensor, sizes, format)
            }
        }
    };
}

// `optional` was torch's own class until 2.1, so those that take one have two names.
maker!(
    empty,
    "_ZN2at6detail13empty_genericEN3c108ArrayRefIlEEPNS1_9AllocatorENS1_14DispatchKeySetENS1_10ScalarTypeESt8optionalINS1_12MemoryFormatEE",
    (allocator: usize, keys: u64),
    (format: u16)
);
maker!(
    old_empty,
    "_ZN2at6detail13empty_genericEN3c108ArrayRefIlEEPNS1_9AllocatorENS1_14DispatchKeySetENS1_10ScalarTypeENS1_8optionalINS1_12MemoryFormatEEE",
    (allocator: usize, keys: u64),
    (format: u16)
);
maker!(
    empty_strided,
    "_ZN2at6detail21empty_strided_genericEN3c108ArrayRefIlEES3_PNS1_9AllocatorENS1_14DispatchKeySetENS1_10ScalarTypeE",
    (strides: Sizes, allocator: usize, keys: u64),
    ()
);
resizer!(
    resize,
    "_ZN2at6native7resize_ERKNS_6TensorEN3c108ArrayRefIlEESt8optionalINS4_12MemoryFormatEE"
);
resizer!(
    old_resize,
    "_ZN2at6native7resize_ERKNS_6TensorEN3c108ArrayRefIlEENS4_8optionalINS4_12MemoryFormatEEE"
);
resizer!(
    resize_cuda,
    "_ZN2at6native12resize_cuda_ERKNS_6TensorEN3c108ArrayRefIlEESt8optionalINS4_12MemoryFormatEE"
);
resizer!(
    old_resize_cuda,
    "_ZN2at6native12resize_cuda_ERKNS_6TensorEN3c108ArrayRefIlEENS4_8optionalINS4_12MemoryFormatEEE"
);

/// The shape of the thread's next tensor. All zeros is none.
pub struct NextShape {
    shape: std::cell::Cell<Shape>,
    is_announced: std::cell::Cell<bool>,
    /// The address of the tensor that got it.
    taken_for: std::cell::Cell<usize>,
}

impl NextShape {
    #[inline]
    fn announce(&self, shape: Option<Shape>) {
        self.is_announced.set(shape.inspect(|shape| self.shape.set(*shape)).is_some());
        self.taken_for.set(0);
    }

    #[inline]
    pub fn take(&self, address: usize) -> Option<Shape> {
        self.is_announced.take().then(|| {
            self.taken_for.set(address);
            self.shape.get()
        })
    }

    fn taken_for(&self) -> Option<usize> {
        Some(self.taken_for.get()).filter(|address| *address != 0)
    }
}
