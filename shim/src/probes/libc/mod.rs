//! The hooks on libc and on the C++ library: the heap, mappings, `dlsym`, `wait` and `exit`.

mod dlsym;
mod exit;
mod malloc;
mod mmap;
mod new;
mod wait;

pub fn install() {
    new::choose_provider();
    exit::register_exit_handler();
}
