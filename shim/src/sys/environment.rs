//! The process's environment, read and changed in place.
//!
//! This avoids `getenv` and `setenv`, because some programs define their own. Those of bash do not
//! work before its `main`.

use std::ffi::{CStr, CString, c_char};
use std::ptr::null_mut;

unsafe extern "C" {
    static mut environ: *mut *mut c_char;
}

/// Returns false until libc has been initialised.
pub fn exists() -> bool {
    // SAFETY: this copies a pointer that only start-up and the program's own calls change.
    !unsafe { environ }.is_null()
}

fn entries() -> impl Iterator<Item = &'static CStr> {
    // SAFETY: `environ` is null or an array of C strings that ends in null. This relies on no
    // thread changing it meanwhile, which holds while the program starts.
    (0..).map_while(|index| unsafe {
        let entry = exists().then(|| *environ.add(index)).filter(|entry| !entry.is_null())?;
        Some(CStr::from_ptr(entry))
    })
}

fn value_in<'a>(entry: &'a CStr, name: &str) -> Option<&'a [u8]> {
    entry.to_bytes().strip_prefix(name.as_bytes())?.strip_prefix(b"=")
}

/// Returns the value of a variable. An empty value counts as unset.
pub fn get(name: &str) -> Option<&'static [u8]> {
    entries().find_map(|entry| value_in(entry, name)).filter(|value| !value.is_empty())
}

/// The names of all variables.
pub fn names() -> impl Iterator<Item = &'static [u8]> {
    entries().filter_map(|entry| entry.to_bytes().split(|&byte| byte == b'=').next())
}

/// Sets a variable. Call it only from our constructor, where no other call can be changing the
/// environment.
pub fn set(name: &str, value: &[u8]) {
    if get(name) == Some(value) {
        return;
    }
    let Ok(entry) = CString::new([name.as_bytes(), b"=", value].concat()) else { return };
    let others = entries().filter(|entry| value_in(entry, name).is_none());
    let all: Vec<_> = others
        .map(|entry| entry.as_ptr().cast_mut())
        .chain([entry.into_raw(), null_mut()])
        .collect();
    // SAFETY: the array and the new string are never freed, and libc accepts an array that it did
    // not make. The old array stays valid for whoever is reading it.
    unsafe { environ = all.leak().as_mut_ptr() };
}
