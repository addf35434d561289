fn main() {
    // Python, torch and libc keep pointers to our code, so it must never be unloaded.
    println!("cargo::rustc-cdylib-link-arg=-Wl,-z,nodelete");
    // Our own references to a hooked function mean our hook, whoever else defines the name.
    println!("cargo::rustc-cdylib-link-arg=-Wl,-Bsymbolic");
}
