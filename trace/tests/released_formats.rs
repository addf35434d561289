//! A file with every kind of record and of label, for each format that has been released.
//!
//! The files never change. If this fails, the format has, and old traces no longer mean the same.

use memshim_trace::context::{Context, ContextId, Function, Label, NameId};
use memshim_trace::event::BlindSpot;
use memshim_trace::file::Reader;
use memshim_trace::gpu::{self, Books, GpuRecord, Request};
use memshim_trace::pool::{Amount, Pool, PoolKind};
use memshim_trace::record::*;

/// Every number is different, so that no two fields can change places unnoticed.
fn format_1() -> Vec<Record> {
    let (id, context) = (ProgramId(0), ContextId(4));
    let amount = |bytes| Amount { bytes, blocks: bytes + 1 };
    let function = Function { file: NameId(0), name: NameId(1), qualified_name: NameId(2) };
    let labels = [
        Label::FramesLeftOut,
        Label::Frame { function, line: 9 },
        Label::Operator(NameId(3)),
        Label::Backing,
    ];
    let kinds = [
        PoolKind::Heap,
        PoolKind::Mmap,
        PoolKind::CpuTensors,
        PoolKind::CudaReserved,
        PoolKind::CudaTensors,
        PoolKind::MappedTensors,
        PoolKind::Pinned,
    ];
    let change = PoolChange {
        pool: Pool::on(PoolKind::CudaTensors, 1),
        allocated: amount(20),
        missed_releases: 22,
        low_bytes: 23,
        high_bytes: 24,
        live: amount(25),
        peak_ns: Some(27),
        contexts: vec![ContextChange {
            context,
            live: amount(28),
            dip: Some(amount(30)),
            at_peak: Some(amount(32)),
        }],
    };
    let books = |at_ns| Books {
        at_ns,
        tensor_bytes: at_ns + 1,
        busy_segment_bytes: at_ns + 2,
        segment_bytes: at_ns + 3,
        reserved_bytes: at_ns + 4,
    };
    let request = Request { device: 1, size: 50, context };
    let reading = gpu::Reading {
        at_ns: 51,
        index: Some(52),
        used_bytes: 53,
        free_bytes: 54,
        reserved_bytes: 55,
        own_bytes: Some(56),
    };
    let out_of_memory = gpu::OutOfMemory {
        failure: gpu::Failure {
            request,
            driver_refused: true,
            expandable: false,
            free_and_total: Some((57, 58)),
        },
        books: books(60),
        largest_gap_bytes: 65,
        segment_count: 66,
        segments: vec![gpu::Segment {
            size: 67,
            free_bytes: 68,
            pieces: vec![gpu::Piece { offset: 69, size: 70, context }],
        }],
    };

    let mut records = vec![
        Record::Run(Run { id: 1, started_unix_s: 2, root_pid: 3, spool: b"spool".into() }),
        Record::Program(Program {
            number: 4,
            pid: 5,
            start_ticks: 6,
            parent_pid: 7,
            arguments: vec![b"job".into()],
            started_ns: 8,
        }),
        Record::Names(id, ["job.py", "step", "Job.step", "aten::mul"].map(Vec::from).into()),
        Record::Contexts(
            id,
            (0..).zip(labels).map(|(at, label)| Context { parent: ContextId(at), label }).collect(),
        ),
        Record::Sources(id, vec![SourceLine { file: NameId(0), line: 9, text: "a * b".into() }]),
        Record::Lost(id, kinds.map(Some).into_iter().chain([None]).zip(10..).collect()),
        Record::Untraced(18),
    ];
    records.extend([None, Some(Mark::Step), Some(Mark::ScriptEnd)].map(|mark| {
        Record::Interval(
            id,
            Interval { start_ns: 34, end_ns: 35, mark, passes: 36, pools: vec![change.clone()] },
        )
    }));
    records.extend(
        [
            BlindSpot::UnknownPython,
            BlindSpot::UnknownTorch,
            BlindSpot::ForeignMalloc,
            BlindSpot::ContextsFull,
            BlindSpot::PoolCache,
            BlindSpot::Managed,
            BlindSpot::UnknownDriver,
        ]
        .map(|spot| Record::Blind(id, spot)),
    );
    records.extend(
        [
            GpuRecord::Identity(gpu::Identity { device: 1, uuid: [37; 16], name: NameId(2) }),
            GpuRecord::Books { device: 1, peak: books(40), now: books(45) },
            GpuRecord::Reading { device: 1, reading },
            GpuRecord::OutOfMemory(out_of_memory),
            GpuRecord::Retry { request, withdraws: true },
        ]
        .map(|record| Record::Gpu(id, record)),
    );
    records.extend(
        [How::Exit(71), How::Exec, How::Vanished].map(|how| {
            Record::Ended(id, Ending { at_ns: Some(72), how, peak_rss_bytes: Some(73) })
        }),
    );
    records.extend([Finish::ByRecorder, Finish::FromRings].map(Record::Finished));
    records
}

#[test]
fn every_record_of_format_1_reads_as_it_was_written() {
    let mut reader = Reader::new(&include_bytes!("format-1-records.bin")[..]).unwrap();
    let frames = std::iter::from_fn(|| reader.next_frame().unwrap().ok());
    assert_eq!(frames.flatten().collect::<Vec<_>>(), format_1());
}
