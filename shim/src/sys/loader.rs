//! Look-ups that only the loader can answer, because they depend on its scopes.
//!
//! These calls free the message that `dlerror` has for the job. So they are made only inside a
//! call of the job's that may do the same: `dlsym`, or a function of CUDA, which loads the driver.

use std::ffi::{CStr, c_char, c_void};
use std::ops::Range;

use crate::sys::image::{self, Image};
use crate::sys::symbols::{self, Lazy, Symbol};

pub type Dlsym = unsafe extern "C" fn(*mut c_void, *const c_char) -> *mut c_void;

/// Returns the next `dlsym` after our own, which may be another preload's.
pub fn real_dlsym() -> Dlsym {
    unsafe extern "C" fn find_nothing(_: *mut c_void, _: *const c_char) -> *mut c_void {
        std::ptr::null_mut()
    }

    static REAL: Lazy = Lazy::new();
    // SAFETY: what is found under this name is a `dlsym`.
    REAL.get(|| symbols::other(c"dlsym")).map_or(find_nothing, |real| unsafe { real.function() })
}

/// Returns the next definition after ours in the global scope.
pub fn next(name: &CStr) -> Option<Symbol> {
    look_up(libc::RTLD_NEXT, name)
}

/// Finds a definition other than ours, in the global scope or else in a library with `hint` in its
/// name.
pub fn hinted(name: &CStr, hint: &str) -> Option<Symbol> {
    // The libraries are fetched one at a time, since `dlopen` must not be called while the loader's
    // list is being walked.
    let mut named = (0..).map_while(|index: usize| {
        let mut seen = 0..;
        Library::first(|library| library.is_named(hint) && seen.next() == Some(index))
    });
    next(name).or_else(|| named.find_map(|library| library.find(name)))
}

/// Calls the real `dlsym`. `handle` must be a pseudo-handle, or come from `dlopen`.
fn look_up(handle: *mut c_void, name: &CStr) -> Option<Symbol> {
    let _errno = crate::sys::errno::Keep::new();
    // SAFETY: `handle` is valid, and `name` is a C string.
    let address = unsafe { real_dlsym()(handle, name.as_ptr()) };
    if address.is_null() {
        clear_error();
    }
    (!address.is_null()).then_some(Symbol(address.addr()))
}

/// The job must not find our failure in `dlerror`. The second call frees the message.
fn clear_error() {
    // SAFETY: `dlerror` has no preconditions, and its result is not used.
    unsafe { (libc::dlerror(), libc::dlerror()) };
}

/// A copy of a loaded library's path and address range. The main program has an empty path.
pub struct Library {
    path: [u8; libc::PATH_MAX as usize],
    pub addresses: Range<usize>,
}

impl Library {
    pub fn containing(address: usize) -> Option<Self> {
        Self::first(|library| library.addresses().contains(&address))
    }

    pub fn first(mut is_wanted: impl FnMut(Image<'_>) -> bool) -> Option<Self> {
        let mut found = None;
        image::find_map(|image| {
            is_wanted(image).then(|| {
                let library = found.insert(Self { path: [0; _], addresses: image.addresses() });
                library
                    .path
                    .iter_mut()
                    .zip(image.path.to_bytes())
                    .for_each(|(to, from)| *to = *from);
            })
        });
        found
    }

    pub fn path(&self) -> &CStr {
        CStr::from_bytes_until_nul(&self.path).unwrap_or_default()
    }

    pub fn file_name(&self) -> &[u8] {
        self.path().to_bytes().rsplit(|&byte| byte == b'/').next().unwrap_or_default()
    }

    /// Finds a definition other than ours in this library or in those it needs. If there is one,
    /// the library is kept loaded for good, so that the address stays valid.
    pub fn find(&self, name: &CStr) -> Option<Symbol> {
        let _errno = crate::sys::errno::Keep::new();
        // SAFETY: the path is a C string, and with RTLD_NOLOAD nothing new is loaded.
        let handle =
            unsafe { libc::dlopen(self.path().as_ptr(), libc::RTLD_LAZY | libc::RTLD_NOLOAD) };
        if handle.is_null() {
            clear_error();
            return None;
        }
        let symbol = look_up(handle, name).filter(|symbol| !symbol.is_ours());
        if symbol.is_none() {
            // SAFETY: this gives back the reference taken above, and nothing from it is kept.
            unsafe { libc::dlclose(handle) };
        }
        symbol
    }
}
