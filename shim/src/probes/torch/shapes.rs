//! Hooks the functions of libtorch that know a tensor's shape before its memory is allocated.
//!
//! Each hook stores the shape in a thread-local, where the hook on the allocator finds it.

use std::cell::Cell;

use bytemuck::Zeroable;
use memshim_trace::coverage::{BlindSpot, TorchCheck};
use memshim_trace::shape::Shape;

use super::record_function;
use crate::abi::torch::names::{mangled, real};
use crate::abi::torch::tensor::{self, Tensor};
use crate::abi::torch::types::Sizes;
use crate::arch::IndirectResult;
use crate::record;
use crate::sys::memory::Direct;
use crate::sys::thread_state::thread_state;

/// The shape of the thread's next tensor.
#[derive(Zeroable)]
struct NextShape {
    shape: Cell<Shape>,
    is_announced: Cell<bool>,
    /// The address of the tensor that has taken it, or 0.
    taken_for: Cell<usize>,
}

thread_state!(fn next() -> &NextShape = "memshim_next_shape");

/// The shape of the tensor that has just been allocated at `address`, if one was announced.
#[inline]
pub fn take(address: usize) -> Option<Shape> {
    next().is_announced.take().then(|| {
        next().taken_for.set(address);
        next().shape.get()
    })
}

#[inline]
fn announce(shape: Option<Shape>) {
    next().is_announced.set(shape.inspect(|shape| next().shape.set(*shape)).is_some());
    next().taken_for.set(0);
}

/// A guard that clears the announced shape, even if the call throws or allocates nothing.
struct Announced;

impl Announced {
    fn new(shape: Option<Shape>) -> Self {
        announce(shape);
        Self
    }
}

impl Drop for Announced {
    fn drop(&mut self) {
        announce(None);
    }
}

/// The first suitable tensor shows where torch keeps a tensor's shape and its data.
#[inline]
fn learn_layout(tensor: usize, shape: Option<Shape>) -> Option<()> {
    let data = Some(next().taken_for.get()).filter(|address| *address != 0)?;
    if !record::self_test(TorchCheck::TensorLayout, tensor::find_layout(tensor, shape?, data)?) {
        record::blind_for_good(BlindSpot::UnknownTensors);
    }
    Some(())
}

/// A hook for a function that makes a tensor, which is returned through a hidden first argument.
/// If no library has the real function, the caller has found ours by name, and gets no tensor.
macro_rules! maker {
    ($hook:ident, ($($before:ident: $before_type:ty),*), ($($after:ident: $after_type:ty),*)) => {
        #[unsafe(export_name = mangled!($hook))]
        pub unsafe extern "C-unwind" fn $hook(
            result: IndirectResult<usize>, sizes: Sizes, $($before: $before_type,)* dtype: u8, $($after: $after_type,)*
        ) -> IndirectResult<usize> {
            type Real = unsafe extern "C-unwind" fn(IndirectResult<usize>, Sizes, $($before_type,)* u8, $($after_type,)*) -> IndirectResult<usize>;
            // SAFETY: the mangled name fixes the signature, and the arguments are the caller's.
            // After the call, `result` has the address of the new tensor.
            unsafe {
                let Some(real) = real!($hook) else {
                    result.write(0);
                    return result;
                };
                record_function::install();
                let shape = sizes.shape(dtype);
                let _announced = Announced::new(shape);
                let returned = real.function::<Real>()(result, sizes, $($before,)* dtype, $($after,)*);
                learn_layout(*result, shape);
                returned
            }
        }
    };
}

macro_rules! resizer {
    ($hook:ident) => {
        #[unsafe(export_name = mangled!($hook))]
        pub unsafe extern "C-unwind" fn $hook(
            tensor: *const usize,
            sizes: Sizes,
            format: u16,
        ) -> *const usize {
            type Real = unsafe extern "C-unwind" fn(*const usize, Sizes, u16) -> *const usize;
            // SAFETY: the mangled name fixes the signature, and the arguments are the caller's. An
            // `at::Tensor` is the address of its `TensorImpl`, which the caller keeps alive.
            unsafe {
                let Some(real) = real!($hook) else { return tensor };
                let memory = &mut Direct::new();
                let dtype = Tensor::at(*tensor, memory).and_then(|tensor| tensor.dtype(memory));
                let _announced = Announced::new(dtype.and_then(|dtype| sizes.shape(dtype)));
                real.function::<Real>()(tensor, sizes, format)
            }
        }
    };
}

maker!(empty, (allocator: usize, keys: u64), (format: u16));
maker!(old_empty, (allocator: usize, keys: u64), (format: u16));
maker!(empty_strided, (strides: Sizes, allocator: usize, keys: u64), ());
resizer!(resize);
resizer!(old_resize);
resizer!(resize_cuda);
resizer!(old_resize_cuda);
