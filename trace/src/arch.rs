//! The processor-specific instructions that the ring uses, with fallbacks for other processors.

#[cfg(target_arch = "x86_64")]
mod imp {
    use std::arch::x86_64::{_MM_HINT_NTA, _mm_lfence, _mm_prefetch, _rdtsc};

    /// The kernel's name for the processor's counter, as a source of time.
    pub const COUNTER_NAME: Option<&str> = Some("tsc");

    #[inline(always)]
    pub fn read_counter() -> u64 {
        // SAFETY: every x86-64 processor has the instruction, and it touches no memory.
        unsafe { _rdtsc() }
    }

    /// Keeps a reading of the counter and the loads around it in the order of the program.
    #[inline(always)]
    pub fn load_fence() {
        // SAFETY: every x86-64 processor has the instruction, and it touches no memory.
        unsafe { _mm_lfence() }
    }

    /// Fetches a cache line that will be written once and never read.
    #[inline(always)]
    pub fn prefetch_once(address: *const u8) {
        // SAFETY: every x86-64 processor has the instruction, and it takes any address.
        unsafe { _mm_prefetch::<_MM_HINT_NTA>(address.cast()) }
    }
}

#[cfg(not(target_arch = "x86_64"))]
mod imp {
    /// With no name, the counter is never chosen as the clock.
    pub const COUNTER_NAME: Option<&str> = None;

    pub fn read_counter() -> u64 {
        0
    }

    pub fn load_fence() {
        std::sync::atomic::fence(std::sync::atomic::Ordering::SeqCst);
    }

    pub fn prefetch_once(_: *const u8) {}
}

pub use imp::{COUNTER_NAME, load_fence, prefetch_once, read_counter};
