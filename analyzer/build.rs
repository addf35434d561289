fn main() {
    // The shim records nothing in a program that exports this name. Without it, an exported
    // LD_PRELOAD would move aside the very trace that we were asked to read.
    println!("cargo::rustc-link-arg-bins=-Wl,--defsym=memshim_stay_idle=main");
    println!("cargo::rustc-link-arg-bins=-Wl,--export-dynamic-symbol=memshim_stay_idle");
}
