//! The doctor's report.

use super::page::{BAD, DOUBTFUL, FAINT, GOOD, PLAIN, Page, STRONG};
use crate::findings::{Checkup, Python};
use crate::render::units::size;

pub fn doctor(checkup: &Checkup, colour: bool) -> String {
    let mut page = Page::new(colour);
    found(&mut page, checkup);
    page.gap();
    page.line(&[(STRONG, "RECORDED")]);

    let python = checkup.python.as_ref().ok();
    let mut row = |what: &str, is_recorded: Option<bool>, why_not: &str| {
        let (style, answer) = match is_recorded {
            Some(true) => (GOOD, "yes"),
            Some(false) => (BAD, "no"),
            None => (DOUBTFUL, "?"),
        };
        let reason = match is_recorded {
            Some(true) => "",
            Some(false) => why_not,
            None => "no trial job could be run",
        };
        page.line(&[
            (style, &format!("  {answer:<5}")),
            (PLAIN, &format!("{what:<41}")),
            (FAINT, reason),
        ]);
    };
    let saw = |what: fn(&Python) -> bool| python.map(what);
    let no_torch = python.is_some_and(|python| python.torch.is_err());
    let torch_reason = |reason| if no_torch { "this Python has no torch" } else { reason };
    row(
        "the heap and mappings",
        saw(|python| python.saw_heap),
        "a static program, or another malloc comes first",
    );
    row(
        "Python stacks",
        saw(|python| python.saw_stacks),
        "they need CPython 3.10 to 3.14, with the GIL",
    );
    row(
        "CPU tensors",
        saw(|python| python.saw_tensors),
        torch_reason("this torch does not call c10::alloc_cpu"),
    );
    row(
        "operators and optimizer steps",
        saw(|python| python.saw_operators),
        torch_reason("this torch lacks the callback"),
    );

    let has_gpu = checkup.driver.as_ref().is_ok_and(|driver| !driver.devices.is_empty());
    let gpu_reason = |reason| if has_gpu { reason } else { "there is no GPU" };
    let has_cuda_torch =
        python.map(|python| has_gpu && python.saw_tensors && python.torch_cuda.is_some());
    row(
        "CUDA tensors and out-of-memory errors",
        has_cuda_torch,
        gpu_reason(torch_reason("this torch is built without CUDA")),
    );
    row("cudaMalloc and kin, pinned memory", Some(has_gpu), gpu_reason(""));
    row(
        "NCCL, cuBLAS, CuPy, JAX and the like",
        Some(has_gpu && checkup.records_driver_calls),
        gpu_reason("set MEMSHIM_DRIVER=1"),
    );
    row(
        "contexts, other processes, free memory",
        Some(has_gpu && checkup.nvml.is_ok()),
        gpu_reason("they need NVML"),
    );
    page.line(&[(
        FAINT,
        "  The first four were tried with a small job. The others follow from what was found.",
    )]);
    page.finish()
}

fn found(page: &mut Page, checkup: &Checkup) {
    page.line(&[(STRONG, "FOUND")]);
    let mut row = |what: &str, text: Result<String, &String>| {
        page.paragraph(
            FAINT,
            &format!("  {what:<8}"),
            &text.unwrap_or_else(|why| format!("none: {why}")),
        );
    };
    row("shim", Ok(checkup.shim.display().to_string()));
    row(
        "Python",
        checkup.python.as_ref().map(|python| format!("{}, {}", python.version, python.path)),
    );
    if let Ok(python) = &checkup.python {
        let cuda =
            python.torch_cuda.as_ref().map_or("no CUDA".into(), |cuda| format!("CUDA {cuda}"));
        row("torch", python.torch.as_ref().map(|version| format!("{version}, built for {cuda}")));
        if let Some(complaint) = &python.complaint {
            row("trace", Err(complaint));
        }
    }
    let cuda = |version: i32| format!("for CUDA up to {}.{}", version / 1000, version % 1000 / 10);
    row("driver", checkup.driver.as_ref().map(|driver| cuda(driver.cuda_version)));
    for (number, device) in checkup.driver.iter().flat_map(|driver| &driver.devices).enumerate() {
        row(
            &format!("cuda:{number}"),
            Ok(format!("{}, {}", device.name, size(device.total_bytes))),
        );
    }
    row("NVML", checkup.nvml.as_ref().map(|version| format!("of driver {version}")));
}
