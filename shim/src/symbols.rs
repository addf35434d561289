//! Finds functions in the libraries of the job.
//!
//! Python opens extension modules with `RTLD_LOCAL`, which hides torch's libraries from
//! `RTLD_NEXT`. They are found through the loader's list instead. All of this takes the loader's
//! lock, so it happens once per function and never while an event is being recorded.

use std::ffi::{CStr, c_char, c_int, c_void};
use std::ops::Range;
use std::sync::atomic::{AtomicUsize, Ordering};

macro_rules! c_name {
    ($name:ident) => {
        $crate::symbols::c_name!(stringify!($name))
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
    /// # Safety
    /// `F` is the type of a pointer to this function.
    #[inline]
    pub unsafe fn function<F: Copy>(self) -> F {
        const { assert!(size_of::<F>() == size_of::<usize>()) };
        // SAFETY: the sizes are equal, and the caller vouches for the type.
        unsafe { std::mem::transmute_copy(&self.0) }
    }

    /// The addresses of the function. Empty if its library does not say.
    pub fn extent(self) -> Range<usize> {
        const RTLD_DL_SYMENT: c_int = 1;
        let (mut info, mut entry) = (std::mem::MaybeUninit::uninit(), std::ptr::null_mut());
        // SAFETY: both results may be written, and the second is then null or a symbol's entry.
        let entry = unsafe {
            libc::dladdr1(self.0 as *const _, info.as_mut_ptr(), &mut entry, RTLD_DL_SYMENT);
            entry.cast::<libc::Elf64_Sym>().as_ref()
        };
        self.0..self.0 + entry.map_or(0, |entry| entry.st_size as usize)
    }

    pub fn is_ours(self) -> bool {
        Library::ours().is_some_and(|ours| ours.addresses.contains(&self.0))
    }
}

/// The definition that the program's own references get.
pub fn global(name: &CStr) -> Option<Symbol> {
    look_up(program(), name)
}

/// The program's handle, which stands for the global scope. `RTLD_DEFAULT` would search us first,
/// since we are linked with `-Bsymbolic`, and `dlopen` is not safe this early.
fn program() -> *mut c_void {
    unsafe extern "C" {
        /// `struct r_debug`: a version, and the first of the loader's maps.
        static _r_debug: [usize; 2];
    }
    // SAFETY: the loader sets both before any library's code runs, and never changes that map.
    unsafe { _r_debug[1] as *mut c_void }
}

/// The definition behind ours in the global scope.
pub fn next(name: &CStr) -> Option<Symbol> {
    look_up(libc::RTLD_NEXT, name)
}

/// A definition other than ours: in the global scope, else in a library with `hint` in its name.
pub fn hinted(name: &CStr, hint: &str) -> Option<Symbol> {
    next(name).or_else(|| {
        Library::all().filter(|library| library.is_named(hint)).find_map(|l| l.find(name))
    })
}

/// As [`hinted`], and failing that in any library at all: it may have been renamed.
pub fn anywhere(name: &CStr, hint: &str) -> Option<Symbol> {
    hinted(name, hint).or_else(|| Library::all().find_map(|library| library.find(name)))
}

/// `handle` is a pseudo-handle, the program's, or came from `dlopen`.
fn look_up(handle: *mut c_void, name: &CStr) -> Option<Symbol> {
    let _errno = crate::errno::Keep::new();
    // SAFETY: `handle` is valid, and `name` is a C string.
    let address = unsafe { real_dlsym()(handle, name.as_ptr()) };
    if address.is_null() {
        clear_error();
    }
    (!address.is_null()).then_some(Symbol(address.addr()))
}

pub type Dlsym = unsafe extern "C" fn(*mut c_void, *const c_char) -> *mut c_void;

/// The `dlsym` behind our own, which may be another preload's.
pub fn real_dlsym() -> Dlsym {
    unsafe extern "C" fn find_nothing(_: *mut c_void, _: *const c_char) -> *mut c_void {
        std::ptr::null_mut()
    }

    static REAL: Lazy = Lazy::new();
    // SAFETY: the names are C strings, and what is found under this one is a `dlsym`.
    unsafe {
        let found = |address: *mut c_void| (!address.is_null()).then_some(Symbol(address.addr()));
        let real = REAL.get(|| {
            let from =
                |handle| found(libc::dlvsym(handle, c"dlsym".as_ptr(), c"GLIBC_2.2.5".as_ptr()));
            match from(libc::RTLD_NEXT) {
                Some(glibcs) => {
                    found(glibcs.function::<Dlsym>()(libc::RTLD_NEXT, c"dlsym".as_ptr()))
                }
                // libc has been preloaded in front of us.
                None => from(program()).filter(|first| !first.is_ours()),
            }
        });
        real.map_or(find_nothing, |real| real.function())
    }
}

/// The job must not find our failure in `dlerror`. The second call frees the message.
fn clear_error() {
    // SAFETY: `dlerror` has no preconditions, and its result is not used.
    unsafe { (libc::dlerror(), libc::dlerror()) };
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

    /// The function that is here, which is `symbol` if there was none.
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

/// A loaded object. The main program has an empty path.
pub struct Library {
    path: [u8; libc::PATH_MAX as usize],
    pub addresses: Range<usize>,
}

impl Library {
    pub fn ours() -> Option<Self> {
        Self::containing(clear_error as fn() as usize)
    }

    pub fn containing(address: usize) -> Option<Self> {
        Self::first(&mut |addresses| addresses.contains(&address))
    }

    /// One at a time, since nothing may be opened while the loader's list is being walked.
    fn all() -> impl Iterator<Item = Self> {
        (0..).map_while(|index: usize| {
            let mut seen = 0..;
            Self::first(&mut |_| seen.next() == Some(index))
        })
    }

    fn first(wanted: &mut dyn FnMut(&Range<usize>) -> bool) -> Option<Self> {
        type Search<'a> = (&'a mut dyn FnMut(&Range<usize>) -> bool, Option<Library>);

        unsafe extern "C" fn visit(
            info: *mut libc::dl_phdr_info,
            _: usize,
            search: *mut c_void,
        ) -> c_int {
            // SAFETY: the loader passes a valid description, with a name and that many program
            // headers, and `search` is the pointer that `first` gave it.
            let (info, name, headers, (wanted, found)) = unsafe {
                let info = &*info;
                let headers = std::slice::from_raw_parts(info.dlpi_phdr, info.dlpi_phnum.into());
                (info, CStr::from_ptr(info.dlpi_name), headers, &mut *search.cast::<Search<'_>>())
            };
            let segments = headers.iter().filter(|header| header.p_type == libc::PT_LOAD);
            let start = segments.clone().map(|segment| segment.p_vaddr).min().unwrap_or(0);
            let end = segments.map(|segment| segment.p_vaddr + segment.p_memsz).max().unwrap_or(0);
            let [start, end] = [start, end].map(|at| info.dlpi_addr.wrapping_add(at) as usize);
            if !wanted(&(start..end)) {
                return 0;
            }
            let library = found.insert(Library { path: [0; _], addresses: start..end });
            library.path.iter_mut().zip(name.to_bytes()).for_each(|(to, from)| *to = *from);
            1
        }

        let mut search: Search<'_> = (wanted, None);
        // SAFETY: `search` outlives the call, and `visit` reads it as the same type.
        unsafe { libc::dl_iterate_phdr(Some(visit), (&raw mut search).cast()) };
        search.1
    }

    pub fn path(&self) -> &CStr {
        CStr::from_bytes_until_nul(&self.path).unwrap_or_default()
    }

    pub fn file_name(&self) -> &[u8] {
        self.path().to_bytes().rsplit(|&byte| byte == b'/').next().unwrap_or_default()
    }

    pub fn is_named(&self, part: &str) -> bool {
        self.file_name().windows(part.len()).any(|window| window == part.as_bytes())
    }

    /// A definition other than ours in this library or in those it needs. If there is one, the
    /// library is kept loaded for good, so that the address stays valid.
    pub fn find(&self, name: &CStr) -> Option<Symbol> {
        let _errno = crate::errno::Keep::new();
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
