//! All that depends on the processor or on the size of a page. A port adds one file here.

#[cfg(not(all(target_os = "linux", target_arch = "x86_64", target_env = "gnu")))]
compile_error!("memshim supports Linux with glibc on x86-64");

mod x86_64;

pub use x86_64::{
    IMPORT_RELOCATIONS, IndirectResult, KernelSigaction, PAGE_BYTES, PageAligned, UNMAPPABLE,
    USER_ADDRESSES, UnwindCache, Unwinder, argument_registers, unwind_registers,
};
pub(crate) use x86_64::{jump_to_chosen, thread_local_block, with_caller};
