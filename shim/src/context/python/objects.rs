//! Looks at Python's objects, with the GIL, and without running any Python code.
//!
//! Every reference is borrowed. Nothing can free an object meanwhile, since the thread keeps the
//! GIL and makes no object that could start the collector, except under [`Objects::without_gc`].

use std::ffi::{CStr, c_char, c_int};
use std::num::NonZeroUsize;

use super::{Frame, Python, layout};
use crate::peek::read;
use crate::symbols;

/// A live object. It must not be kept once Python code has run, unless a reference is held.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
#[repr(transparent)]
pub struct Object(NonZeroUsize);

/// Proof that this thread has the GIL and that no exception is being raised.
#[derive(Clone, Copy)]
pub struct Objects {
    pub python: &'static Python,
}

macro_rules! api {
    ($($name:ident: $type:ty,)*) => {
        #[allow(non_snake_case)]
        pub struct Api {
            $(pub $name: $type,)*
        }

        impl Api {
            pub fn look_up() -> Option<Self> {
                // SAFETY: each type is the symbol's declaration in CPython's headers.
                Some(Self { $($name: unsafe { symbols::global(symbols::c_name!($name))?.function() },)* })
            }
        }
    };
}

api! {
    PyCell_Type: Object,
    PyFunction_Type: Object,
    PyList_Type: Object,
    PyModule_Type: Object,
    PyInterpreterState_Get: unsafe extern "C" fn() -> usize,
    PyInterpreterState_ThreadHead: unsafe extern "C" fn(usize) -> Option<NonZeroUsize>,
    PyThreadState_Next: unsafe extern "C" fn(NonZeroUsize) -> Option<NonZeroUsize>,
    PyList_New: unsafe extern "C" fn(usize) -> Option<Object>,
    PyCFunction_Type: Object,
    PyObject_IS_GC: unsafe extern "C" fn(Object) -> c_int,
    Py_AddPendingCall: unsafe extern "C" fn(extern "C" fn(usize) -> c_int, usize) -> c_int,
    PyDict_GetItemString: unsafe extern "C" fn(Object, *const c_char) -> Option<Object>,
    PyDict_Next: unsafe extern "C" fn(Object, &mut isize, &mut Option<Object>, &mut Option<Object>) -> c_int,
    PyErr_Clear: unsafe extern "C" fn(),
    PyErr_Occurred: unsafe extern "C" fn() -> Option<Object>,
    PyGC_Disable: unsafe extern "C" fn() -> c_int,
    PyGC_Enable: unsafe extern "C" fn() -> c_int,
    PyImport_GetModuleDict: unsafe extern "C" fn() -> Option<Object>,
    PyList_GetItem: unsafe extern "C" fn(Object, usize) -> Option<Object>,
    PyObject_GenericGetDict: unsafe extern "C" fn(Object, usize) -> Option<Object>,
    PyTuple_GetItem: unsafe extern "C" fn(Object, usize) -> Option<Object>,
    PyType_IsSubtype: unsafe extern "C" fn(Object, Object) -> c_int,
    PyWeakref_NewRef: unsafe extern "C" fn(Object, usize) -> Option<Object>,
    Py_DecRef: unsafe extern "C" fn(Object),
    Py_IncRef: unsafe extern "C" fn(Object),
}

/// `vectorcallfunc`. A daemon thread that wakes during the teardown is unwound through it.
pub type Vectorcall =
    unsafe extern "C-unwind" fn(Object, *const Object, usize, Option<Object>) -> Option<Object>;

/// The code of a built-in function. None of the ways to call one has more than four arguments.
pub type Builtin = unsafe extern "C-unwind" fn(usize, usize, usize, usize) -> Option<Object>;

pub(super) const LIST: u64 = 1 << 25;
pub(super) const TUPLE: u64 = 1 << 26;
pub(super) const STRING: u64 = 1 << 28;
const DICT: u64 = 1 << 29;
pub(super) const CLASS: u64 = 1 << 31;

impl Object {
    /// # Safety
    /// `address` is 0 or that of a live object.
    pub unsafe fn at(address: usize) -> Option<Self> {
        NonZeroUsize::new(address).map(Self)
    }

    pub fn address(self) -> usize {
        self.0.get()
    }

    pub fn class(self) -> Self {
        // SAFETY: every object has a type, which it keeps alive.
        unsafe { read(self.address(), layout::OBJECT_TYPE) }
    }

    /// With its module in front only if the class is written in C.
    pub fn class_name<'a>(self) -> &'a [u8] {
        // SAFETY: every type has a name, which lives as long as it does.
        unsafe { CStr::from_ptr(read(self.class().address(), layout::TYPE_NAME)).to_bytes() }
    }

    pub(super) fn is(self, flags: u64) -> bool {
        // SAFETY: every type has flags.
        unsafe { read::<u64>(self.class().address(), layout::TYPE_FLAGS) & flags != 0 }
    }

    pub fn is_dict(self) -> bool {
        self.is(DICT)
    }

    pub fn is_class(self) -> bool {
        self.is(CLASS)
    }
}

/// Tells whether an object is still the one that it was, and does not keep it alive.
pub struct Weak(Object);

impl Weak {
    /// Needs the GIL.
    #[inline]
    pub fn is(&self, address: usize) -> bool {
        // SAFETY: we hold a reference to the weak reference, which names `None` once it is dead.
        unsafe { read::<usize>(self.0.address(), layout::WEAK_TARGET) == address }
    }
}

impl Objects {
    /// # Safety
    /// The thread has the GIL, and keeps it while the result is used.
    #[inline]
    pub unsafe fn get() -> Option<Self> {
        let python = Python::get().filter(|python| !python.is_finalizing())?;
        // SAFETY: the caller's promise.
        unsafe { (python.api.PyErr_Occurred)() }.is_none().then_some(Self { python })
    }

    /// For work that makes objects. A collection would run the job's finalizers.
    pub fn without_gc<T>(self, work: impl FnOnce() -> T) -> T {
        let api = &self.python.api;
        // SAFETY: both only need the GIL.
        unsafe {
            let was_on = (api.PyGC_Disable)() != 0;
            let result = work();
            if was_on {
                (api.PyGC_Enable)();
            }
            result
        }
    }

    pub fn is_instance(self, object: Object, class: Object) -> bool {
        // SAFETY: both are types.
        class.is_class()
            && unsafe { (self.python.api.PyType_IsSubtype)(object.class(), class) != 0 }
    }

    /// Keeps `object` alive for good.
    pub fn keep(self, object: Object) -> Object {
        // SAFETY: the object is alive.
        unsafe { (self.python.api.Py_IncRef)(object) };
        object
    }

    pub fn watch(self, object: Object) -> Option<Weak> {
        // SAFETY: the object is alive, and no callback is given.
        self.checked(unsafe { (self.python.api.PyWeakref_NewRef)(object, 0) }).map(Weak)
    }

    pub fn stop_watching(self, weak: &Weak) {
        // SAFETY: the caller drops `weak`, whose reference this is. Freeing it runs no code.
        unsafe { (self.python.api.Py_DecRef)(weak.0) }
    }

    /// A module that has been imported.
    pub fn module(self, name: &CStr) -> Option<Object> {
        // SAFETY: it only needs the GIL.
        let module = self.item(unsafe { (self.python.api.PyImport_GetModuleDict)() }?, name)?;
        self.is_instance(module, self.python.api.PyModule_Type).then_some(module)
    }

    /// The `__dict__` of an instance, a class or a module.
    pub fn attributes(self, object: Object) -> Option<Object> {
        let api = &self.python.api;
        // SAFETY: a type has a field for its dict. Any other object keeps its own reference to
        // the dict that is returned.
        unsafe {
            if object.is_class() {
                return read(object.address(), layout::TYPE_DICT);
            }
            self.checked((api.PyObject_GenericGetDict)(object, 0))
                .inspect(|dict| (api.Py_DecRef)(*dict))
        }
    }

    /// What the object's own `__dict__` has: no property runs.
    pub fn attribute(self, object: Object, name: &CStr) -> Option<Object> {
        self.item(self.attributes(object)?, name)
    }

    pub fn item(self, dict: Object, key: &CStr) -> Option<Object> {
        dict.is_dict().then_some(())?;
        // SAFETY: it is a dict and the key a C string. A missing key is no error.
        unsafe { (self.python.api.PyDict_GetItemString)(dict, key.as_ptr()) }
    }

    /// The keys and values of a dict, and nothing for any other object.
    pub fn entries(self, dict: Object) -> impl Iterator<Item = (Object, Object)> {
        let mut position = 0;
        std::iter::from_fn(move || {
            let (mut key, mut value) = (None, None);
            // SAFETY: the function checks that it is a dict, and the position is its own.
            unsafe { (self.python.api.PyDict_Next)(dict, &mut position, &mut key, &mut value) };
            key.zip(value)
        })
    }

    /// The elements of a tuple or a list, and nothing for any other object.
    pub fn elements(self, sequence: Object) -> impl Iterator<Item = Object> {
        let api = &self.python.api;
        let get = if sequence.is(LIST) { api.PyList_GetItem } else { api.PyTuple_GetItem };
        // SAFETY: both kinds have a length, and the function for the kind gets an index below it.
        unsafe {
            let length =
                if sequence.is(LIST | TUPLE) { read(sequence.address(), layout::SIZE) } else { 0 };
            (0..length).filter_map(move |index| get(sequence, index))
        }
    }

    /// The end of a string, as far as it fits. Empty for any other object.
    pub fn text(self, string: Object, buffer: &mut [u8]) -> &[u8] {
        // SAFETY: it is a live string.
        if string.is(STRING) { unsafe { self.python.text(string.address(), buffer) } } else { &[] }
    }

    /// The names and values of a frame's variables. Reading `f_locals` instead would make a copy
    /// that keeps them alive.
    pub fn variables(self, frame: Frame) -> impl Iterator<Item = (Object, Object)> {
        let (python, layout) = (self.python, &self.python.layout);
        let code = python.code_of(frame).filter(|_| !python.frames_outlive_variables).into_iter();
        // SAFETY: these fields of a code object are tuples, with a name for each slot of its frames.
        let field = |code: usize, at: usize| unsafe { read::<Object>(code, at) };
        let tuples =
            code.flat_map(move |code| layout.code_variables.iter().map(move |at| field(code, *at)));
        tuples.flat_map(move |names| self.elements(names)).enumerate().filter_map(
            move |(slot, name)| {
                // SAFETY: the frame is alive. A slot is empty or has a reference, on 3.14 with flags
                // in its low bits, and so has a cell.
                unsafe {
                    let value = Object::at(
                        read::<usize>(frame.0.get(), layout.frame_locals + 8 * slot) & !3,
                    )?;
                    let is_cell = value.class() == python.api.PyCell_Type;
                    Some((
                        name,
                        if is_cell {
                            read::<Option<_>>(value.address(), layout::CELL_VALUE)?
                        } else {
                            value
                        },
                    ))
                }
            },
        )
    }

    /// Has every call of a Python function go to `wrapper`, after giving `keep_real` what ran it
    /// before. The job sees the same function, with the same code, and no frame more.
    pub fn wrap(
        self,
        function: Object,
        wrapper: Vectorcall,
        keep_real: impl FnOnce(Vectorcall),
    ) -> Option<()> {
        (function.class() == self.python.api.PyFunction_Type).then_some(())?;
        // SAFETY: a function's type says where it keeps this pointer, and the GIL guards it. Where
        // Python has a setter, that also drops what the interpreter has assumed.
        unsafe {
            let offset = read::<usize>(function.class().address(), layout::TYPE_VECTORCALL_OFFSET);
            keep_real(read::<Option<_>>(function.address(), offset)?);
            match symbols::global(c"PyFunction_SetVectorcall") {
                Some(set) => {
                    set.function::<unsafe extern "C" fn(Object, Vectorcall)>()(function, wrapper)
                }
                None => ((function.address() + offset) as *mut Vectorcall).write(wrapper),
            }
        }
        Some(())
    }

    /// As [`Self::wrap`], for a function that pybind11 has made.
    pub fn wrap_builtin(
        self,
        function: Object,
        wrapper: Builtin,
        keep_real: impl FnOnce(Builtin),
    ) -> Option<()> {
        if !self.is_instance(function, self.python.api.PyCFunction_Type) {
            return None;
        }
        // SAFETY: such a function begins with its `PyMethodDef`, whose second word is the code.
        // That is writable, since Python's API does not declare it constant, and the GIL guards it.
        unsafe {
            let code = (read::<usize>(function.address(), 16) + 8) as *mut Builtin;
            keep_real(code.read());
            code.write(wrapper);
        }
        Some(())
    }

    /// The job must not get an exception of ours.
    pub fn checked(self, result: Option<Object>) -> Option<Object> {
        if result.is_none() {
            // SAFETY: it only needs the GIL, and no exception was set before.
            unsafe { (self.python.api.PyErr_Clear)() };
        }
        result
    }
}
