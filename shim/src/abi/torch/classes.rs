//! The Python classes by which torch's objects are recognised.

use std::sync::OnceLock;

use crate::abi::cpython::{Gil, Kept, Object};

pub struct Classes {
    tensor: Kept,
    module: Kept,
}

static CLASSES: OnceLock<Classes> = OnceLock::new();

impl Classes {
    pub fn are_known() -> bool {
        CLASSES.get().is_some()
    }

    /// Looks for the classes. If torch has defined them by now, it returns `nn.Module`.
    pub fn find(gil: Gil<'_>) -> Option<Object<'_>> {
        let tensor = gil
            .class(c"torch._C", c"TensorBase")
            .or_else(|| gil.class(c"torch._C", c"_TensorBase"))?;
        let module = gil.class(c"torch.nn.modules.module", c"Module")?;
        CLASSES.set(Self { tensor: gil.keep(tensor), module: gil.keep(module) }).ok()?;
        Some(module)
    }

    #[inline]
    pub fn is_tensor(gil: Gil<'_>, object: Object<'_>) -> bool {
        CLASSES.get().is_some_and(|classes| gil.is_instance(object, gil.bind(classes.tensor)))
    }

    pub fn is_module(gil: Gil<'_>, object: Object<'_>) -> bool {
        CLASSES.get().is_some_and(|classes| gil.is_instance(object, gil.bind(classes.module)))
    }
}
