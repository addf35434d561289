//! A file with every kind of record and of label, for each format that has been released.
//!
//! The files never change. If this fails, the format has, and old traces no longer mean the same.

use memshim_trace::context::{Context, ContextId, Function, Label, NameId};
use memshim_trace::event::BlindSpot;
use memshim_trace::file::Reader;
use memshim_trace::gpu::{self, Books, GpuRecord, Request};
use memshim_trace::holder::{Collected, Found, Holding, Link, Look};
use memshim_trace::module::{Fact, Size, Weight};
use memshim_trace::pool::{Amount, Pool, PoolKind};
use memshim_trace::record::*;
use memshim_trace::resident::{Cgroup, CgroupId, Copied, Heap, Machine, Resident, Sample, Shares};
use memshim_trace::shape::Shape;
use memshim_trace::steps::Signal;
use memshim_trace::story::{Chapter, Entry, Form, Opening};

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
        Label::Part { name: NameId(1), class: NameId(2) },
        Label::Module(ContextId(5)),
        Label::Backward(NameId(3)),
        Label::Mark(NameId(1)),
        Label::Sampled,
        Label::Native { library: NameId(0), build_id: NameId(1), offset: 74 },
    ];
    let links = [
        Link::Function,
        Link::Module,
        Link::Cycle,
        Link::Attribute,
        Link::Key,
        Link::Item,
        Link::Inside,
        Link::Graph,
    ];
    let labels = labels.into_iter().chain(links.map(|link| Label::Path {
        link,
        name: NameId(1),
        class: NameId(2),
    }));
    let signals = [Signal::Optimizer, Signal::Loader, Signal::Model, Signal::Loop(context)];
    let kinds = [
        PoolKind::Heap,
        PoolKind::Mmap,
        PoolKind::CpuTensors,
        PoolKind::CudaReserved,
        PoolKind::CudaTensors,
        PoolKind::MappedTensors,
        PoolKind::Pinned,
        PoolKind::Python,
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
        ..Books::default()
    };
    let request = Request { device: 1, size: 50, context };
    let reading = gpu::Reading {
        sibling_bytes: 0,
        at_ns: 51,
        index: Some(52),
        used_bytes: 53,
        free_bytes: 54,
        reserved_bytes: 55,
        own_bytes: Some(56),
    };
    let out_of_memory = gpu::OutOfMemory {
        failure: gpu::Failure {
            purpose: gpu::Purpose::Block,
            segment_bytes: None,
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
        Record::Run(Run {
            id: 1,
            started_unix_s: 2,
            root_pid: 3,
            spool: b"spool".into(),
            host: b"host".into(),
            generation: 120,
        }),
        Record::Program(Program {
            number: 4,
            pid: 5,
            start_ticks: 6,
            parent_pid: 7,
            arguments: vec![b"job".into()],
            started_ns: 8,
            is_fork: true,
            rank: Some(75),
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
    records.extend([None, Some(Mark::Tick(Signal::Model)), Some(Mark::ScriptEnd)].map(|mark| {
        Record::Interval(
            id,
            Interval {
                start_ns: 34,
                end_ns: 35,
                mark,
                ticks: signals.into_iter().zip(76..).collect(),
                script_ran: true,
                pools: vec![change.clone()],
                merged_weight: Some(121),
            },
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
            BlindSpot::UnknownTensors,
            BlindSpot::UnknownGraph,
            BlindSpot::NoUnwinding,
            BlindSpot::HeapSampled,
            BlindSpot::HeapOff,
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
    records.extend(about_tensors(id, context));
    records.extend(about_causes(id, context));
    records.extend([Finish::ByRecorder, Finish::FromRings].map(Record::Finished));
    records
}

fn about_tensors(id: ProgramId, context: ContextId) -> [Record; 5] {
    let (shape, module) = (Shape::new(6, &[80, 81]), ContextId(5));
    let chapter = Chapter {
        end_ns: 82,
        made: 83,
        forms: vec![Form { pool: Pool::CPU_TENSORS, size: 84, context, shape }],
        weights: vec![(85, Weight { module, is_parameter: true, shape })],
        entries: vec![
            Entry::Made(0),
            Entry::Freed { ago: 86, by: context },
            Entry::Input { ago: 87 },
            Entry::Call(context),
            Entry::Return(module),
            Entry::Tick(Signal::Loader),
            Entry::ScriptEnd,
            Entry::Repeat { back: 2, count: 88 },
        ],
    };
    let size = Size { parameters: 89, parameter_bytes: 90, buffer_bytes: 91 };
    let opening = Opening {
        at_ns: 122,
        position: 123,
        operators: 124,
        made: 125,
        ticks: vec![(Signal::Model, 126)],
        forms: chapter.forms.clone(),
        alive: vec![(127, 0)],
    };
    [
        Record::Volume(id, opening),
        Record::Reduced(id),
        Record::Story(id, chapter),
        Record::Module(id, module, Fact::Size(size)),
        Record::Module(id, module, Fact::Shapes { input: shape, output: None }),
    ]
}

fn about_causes(id: ProgramId, context: ContextId) -> [Record; 6] {
    let (pool, amount) = (Pool::PYTHON, |bytes| Amount { bytes, blocks: bytes + 1 });
    let paths = vec![Holding { path: ContextId(11), amount: amount(92), used_bytes: 94 }];
    let rows = vec![Found { pool, context, live: amount(95), paths }];
    let shares = Some(Shares { pss_bytes: 97, private_bytes: 98, dirty_bytes: 99 });
    let cgroup =
        Cgroup { id: CgroupId(0), used_bytes: 100, limit_bytes: Some(101), oom_kills: Some(102) };
    [
        Record::Look(id, Look { at_ns: 103, took_ns: 104, rows }),
        Record::Collected(
            id,
            Collected { start_ns: 105, end_ns: 106, rows: vec![(pool, context, amount(107))] },
        ),
        Record::Resident(
            id,
            Resident::Sample(Sample {
                at_ns: 109,
                rss_bytes: 110,
                anonymous_bytes: 111,
                shares,
                overhead: None,
            }),
        ),
        Record::Resident(id, Resident::Heap(112, Heap { used_bytes: 113, free_bytes: 114 })),
        Record::Resident(id, Resident::Copied(Copied { parent: id, rows: vec![(context, 115)] })),
        Record::Machine(Machine {
            at_ns: 116,
            total_bytes: 117,
            available_bytes: 118,
            oom_kills: Some(119),
            cgroups: vec![cgroup],
        }),
    ]
}

#[test]
fn every_record_of_format_1_reads_as_it_was_written() {
    let mut reader = Reader::new(&include_bytes!("format-1-records.bin")[..]).unwrap();
    let frames = std::iter::from_fn(|| reader.next_frame().unwrap().ok());
    assert_eq!(frames.flatten().collect::<Vec<_>>(), format_1());
}
