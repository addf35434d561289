//! Tells the user why the recorder has stopped.

use memshim_spool::{Control, Failure};

use crate::sys::say::say;

/// Prints why the recorder gave up, unless another process or thread has reported it already.
pub fn report_failure(control: &Control, failure: Failure) {
    if !control.is_first_to_report() {
        return;
    }
    let stopped = "the recorder stopped, and the job is unharmed";
    match failure {
        Failure::Io(code) => say!(
            "{stopped}: {} (os error {code}). The trace says what it lacks. Set MEMSHIM_OUT \
                 to a place with more room",
            std::io::Error::from_raw_os_error(code).kind()
        ),
        Failure::Deleted => say!("{stopped}: its trace was deleted"),
        Failure::Changed => say!("{stopped}: something else has cut or changed its trace"),
        Failure::Limit => say!(
            "{stopped}: even thinned, the trace does not fit {} bytes. It says what it lacks. \
                 Raise MEMSHIM_MAX_SIZE",
            control.manifest.limit_bytes
        ),
        Failure::OutOfMemory => say!(
            "{stopped}: it ran out of memory, and the trace says what it lacks. It shares the \
                 job's limits: raise `ulimit -v`, or set MEMSHIM_HEAP=sampled"
        ),
        Failure::Panic => {
            let message = control.panic_message();
            let length = message.iter().position(|byte| *byte == 0).unwrap_or(message.len());
            let message = message.get(..length).unwrap_or_default().escape_ascii();
            say!("{stopped}: it met a bug in memshim, so please report this line: {message}")
        }
    }
}
