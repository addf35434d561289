//! What torch is doing: its operators, marks, modules and loaders.

pub mod backward;
mod census;
mod loader;
mod marks;
pub mod modules;
pub mod node;
pub mod operator;
pub mod scope;
pub mod tensor;

use std::ffi::CStr;
use std::sync::OnceLock;

pub use scope::follow;

use super::python::objects::{Object, Objects};

/// The classes that we tell objects by.
pub struct Classes {
    pub tensor: Object,
    pub module: Object,
}

static CLASSES: OnceLock<Classes> = OnceLock::new();

impl Classes {
    #[inline]
    pub fn get() -> Option<&'static Self> {
        CLASSES.get()
    }
}

pub fn is_attached() -> bool {
    Classes::get().is_some() && loader::is_wrapped()
}

/// Call it whenever one of torch's Python files has been run. It hooks what has come to exist.
#[cold]
pub fn attach(objects: Objects) {
    let class = |module: &CStr, name: &CStr| {
        objects.attribute(objects.module(module)?, name).filter(|class| class.is_class())
    };
    if Classes::get().is_none()
        && let Some(tensor) =
            class(c"torch._C", c"TensorBase").or_else(|| class(c"torch._C", c"_TensorBase"))
        && let Some(module) = class(c"torch.nn.modules.module", c"Module")
    {
        _ = CLASSES.set(Classes { tensor: objects.keep(tensor), module: objects.keep(module) });
        follow();
        modules::wrap(objects, module);
        crate::holders::scan_before_operators();
        crate::hooks::follow_private_pools(objects);
        let version = objects
            .module(c"torch.version")
            .and_then(|module| objects.attribute(module, c"__version__"));
        if let Some(version) = version
            && let Ok(text) = str::from_utf8(objects.text(version, &mut [0; 128]))
        {
            crate::hooks::note_torch_version(text);
        }
    }
    if !loader::is_wrapped()
        && let Some(iterator) = class(c"torch.utils.data.dataloader", c"_BaseDataLoaderIter")
    {
        loader::wrap(objects, iterator);
    }
}
