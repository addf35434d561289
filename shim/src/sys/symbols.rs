//! Finds functions in the libraries of the job, without changing the loader's state.
//!
//! The libraries are searched in the order of their loading. For those that the program started
//! with, that is the order in which the loader binds. It also reaches the ones that Python opens
//! with `RTLD_LOCAL`, such as torch's.

use std::ffi::CStr;
use std::ops::Range;
use std::sync::atomic::{AtomicUsize, Ordering};

use crate::sys::image::{self, Image};

macro_rules! c_name {
    ($name:ident) => {
        $crate::sys::symbols::c_name!(stringify!($name))
    };
    ($name:expr) => {
        const {
            match std::ffi::CStr::from_bytes_with_nul(concat!($name, "\0").as_bytes()) {
                Ok(name) => name,
                Err(_) => c"",
            }
        }
    };
}
pub(crate) use c_name;

/// The address of a symbol.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Symbol(pub usize);

impl Symbol {
    /// Casts the address to a function pointer.
    ///
    /// # Safety
    /// `F` is the type of a pointer to this function.
    #[inline]
    pub unsafe fn function<F: Copy>(self) -> F {
        const { assert!(size_of::<F>() == size_of::<usize>()) };
        // SAFETY: the sizes are equal, and the caller vouches for the type.
        unsafe { std::mem::transmute_copy(&self.0) }
    }

    pub fn is_ours(self) -> bool {
        self.is_in(|library| library.is_ours())
    }

    /// Whether the symbol lies in a library for which `is_wanted` returns true.
    pub fn is_in(self, is_wanted: impl Fn(Image<'_>) -> bool) -> bool {
        image::find_map(|library| library.addresses().contains(&self.0).then(|| is_wanted(library)))
            .unwrap_or(false)
    }
}

/// Returns the address range of the first definition of `name`.
pub fn extent(name: &CStr) -> Option<Range<usize>> {
    image::find_map(|library| library.definition(name))
}

/// The first definition, which is the one that the program's own references get.
pub fn global(name: &CStr) -> Option<Symbol> {
    extent(name).map(|addresses| Symbol(addresses.start))
}

/// The first definition in a library that was loaded after ours.
pub fn next(name: &CStr) -> Option<Symbol> {
    let mut is_behind_us = false;
    image::find_map(|library| {
        let found = is_behind_us.then(|| library.definition(name)).flatten();
        is_behind_us |= library.is_ours();
        found.map(|addresses| Symbol(addresses.start))
    })
}

/// Returns the first definition after ours, or failing that one in front of ours.
pub fn other(name: &CStr) -> Option<Symbol> {
    let in_front = || global(name).filter(|symbol| !symbol.is_ours());
    next(name).or_else(in_front)
}

/// A function that is looked up at its first call.
#[derive(Default)]
pub struct Lazy(AtomicUsize);

impl Lazy {
    pub const fn new() -> Self {
        Self(AtomicUsize::new(0))
    }

    #[inline(always)]
    pub fn get(&self, find: impl FnOnce() -> Option<Symbol>) -> Option<Symbol> {
        match self.0.load(Ordering::Relaxed) {
            0 => self.fill(find),
            address => Some(Symbol(address)),
        }
    }

    /// Stores `symbol` if no function is cached yet, and returns the cached one.
    pub fn get_or_set(&self, symbol: Symbol) -> Symbol {
        self.0
            .compare_exchange(0, symbol.0, Ordering::Relaxed, Ordering::Relaxed)
            .map_or_else(Symbol, |_| symbol)
    }

    #[cold]
    #[inline(never)]
    fn fill(&self, find: impl FnOnce() -> Option<Symbol>) -> Option<Symbol> {
        find().inspect(|symbol| self.0.store(symbol.0, Ordering::Relaxed))
    }
}
