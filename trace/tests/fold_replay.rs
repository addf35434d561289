//! The fold, the file and the model together, against a replay that keeps everything.

use std::collections::BTreeMap;

use memshim_trace::context::{Context, ContextId, Label};
use memshim_trace::event::{Event, ThreadToken};
use memshim_trace::file::Writer;
use memshim_trace::fold::{Blocks, Fold};
use memshim_trace::model::{State, Trace};
use memshim_trace::pool::{Amount, Pool, PoolKind};
use memshim_trace::record::{Finish, Program, ProgramId, Record};
use memshim_trace::steps::StepSource;
use memshim_trace::tensor_log::Entry;
use proptest::prelude::*;
use proptest::test_runner::RngSeed;

const CONTEXTS: u32 = 5;
const THREAD: ThreadToken = ThreadToken(1);
const POOLS: [Pool; 4] = [
    Pool::HEAP,
    Pool::CPU_TENSORS,
    Pool { kind: PoolKind::CudaTensors, device: Some(0) },
    Pool { kind: PoolKind::CudaTensors, device: Some(1) },
];

#[derive(Clone, Debug)]
enum Action {
    /// Allocates at the address, or releases what is there.
    Toggle {
        pool: Pool,
        address: u64,
        size: u64,
        context: ContextId,
    },
    FailedResize {
        pool: Pool,
        address: u64,
    },
    Map {
        address: u64,
        size: u64,
        context: ContextId,
    },
    Unmap {
        address: u64,
        size: u64,
    },
    FailedUnmap {
        address: u64,
        size: u64,
    },
    Step,
    ScriptEnd,
    Wait,
    Checkpoint,
    /// The recorder is killed after a checkpoint, and a reader takes over.
    Resume,
}

fn actions(max_length: usize) -> impl Strategy<Value = Vec<Action>> {
    let pool = || proptest::sample::select(&POOLS[..]);
    // The addresses lie a Fibonacci number apart, so that they compete for the same hash slots.
    let address = || (0..12u64).prop_map(|index| index / 4 + index % 4 * 832_040);
    let context = || (0..=CONTEXTS).prop_map(ContextId);
    let action = prop_oneof![
        40 => (pool(), address(), 0..1000u64, context())
            .prop_map(|(pool, address, size, context)| Action::Toggle { pool, address, size, context }),
        3 => (pool(), address()).prop_map(|(pool, address)| Action::FailedResize { pool, address }),
        5 => (0..40u64, 1..15u64, context())
            .prop_map(|(address, size, context)| Action::Map { address, size, context }),
        5 => (0..40u64, 0..15u64).prop_map(|(address, size)| Action::Unmap { address, size }),
        2 => (0..40u64, 0..15u64).prop_map(|(address, size)| Action::FailedUnmap { address, size }),
        4 => Just(Action::Step),
        1 => Just(Action::ScriptEnd),
        4 => Just(Action::Wait),
        3 => Just(Action::Checkpoint),
        1 => Just(Action::Resume),
    ];
    proptest::collection::vec(action, 0..max_length)
}

type Contents = BTreeMap<ContextId, Amount>;

/// Recounts everything after every event. Mappings are kept byte by byte.
#[derive(Default)]
struct Naive {
    blocks: BTreeMap<(PoolKind, u64), (Pool, u64, ContextId)>,
    /// For each mapped byte, the number of its mapping and its context.
    mapped: BTreeMap<u64, (usize, ContextId)>,
    allocated: BTreeMap<Pool, Amount>,
    peaks: BTreeMap<Pool, Contents>,
    at_script_end: Option<BTreeMap<Pool, Contents>>,
    steps: u64,
}

impl Naive {
    fn contents(&self) -> BTreeMap<Pool, Contents> {
        let mut all = BTreeMap::<Pool, Contents>::new();
        for (pool, size, context) in self.blocks.values() {
            *all.entry(*pool).or_default().entry(*context).or_default() += Amount::block(*size);
        }
        for (address, owner) in &self.mapped {
            let starts = self.mapped.get(&address.wrapping_sub(1)) != Some(owner);
            let byte = Amount { bytes: 1, blocks: u64::from(starts) };
            *all.entry(Pool::MMAP).or_default().entry(owner.1).or_default() += byte;
        }
        all
    }

    /// Returns the events that a shim would send.
    fn act(&mut self, number: usize, action: &Action) -> Vec<Event<'static>> {
        let events = match *action {
            Action::Toggle { pool, address, size, context } => {
                if self.blocks.remove(&(pool.kind, address)).is_some() {
                    vec![Event::Release { kind: pool.kind, address }]
                } else {
                    self.blocks.insert((pool.kind, address), (pool, size, context));
                    *self.allocated.entry(pool).or_default() += Amount::block(size);
                    vec![Event::Allocate { pool, address, size, context }]
                }
            }
            Action::FailedResize { pool, address } => vec![
                Event::PendingRelease { kind: pool.kind, address, thread: THREAD },
                Event::Restore { thread: THREAD },
            ],
            Action::Map { address, size, context } => {
                self.mapped.extend((address..address + size).map(|byte| (byte, (number, context))));
                *self.allocated.entry(Pool::MMAP).or_default() += Amount::block(size);
                vec![Event::Allocate { pool: Pool::MMAP, address, size, context }]
            }
            Action::Unmap { address, size } => {
                self.mapped.retain(|byte, _| !(address..address + size).contains(byte));
                vec![Event::PendingRangeRelease {
                    kind: PoolKind::Mmap,
                    address,
                    size,
                    thread: THREAD,
                }]
            }
            Action::FailedUnmap { address, size } => vec![
                Event::PendingRangeRelease { kind: PoolKind::Mmap, address, size, thread: THREAD },
                Event::Restore { thread: THREAD },
            ],
            Action::Step => {
                self.steps += u64::from(self.at_script_end.is_none());
                vec![Event::Tick(StepSource::Optimizer)]
            }
            Action::ScriptEnd => {
                self.at_script_end = self.at_script_end.take().or(Some(self.contents()));
                vec![Event::ScriptEnd]
            }
            Action::Wait | Action::Checkpoint | Action::Resume => vec![],
        };
        for (pool, contents) in self.contents() {
            let peak = self.peaks.entry(pool).or_default();
            if bytes(&contents) > bytes(peak) {
                *peak = contents;
            }
        }
        events
    }
}

fn bytes(contents: &Contents) -> u64 {
    contents.values().map(|amount| amount.bytes).sum()
}

/// Runs `actions` through the fold into a file. Also returns the file's length at each checkpoint.
fn record(actions: &[Action], naive: &mut Naive) -> (Vec<u8>, Vec<usize>) {
    let id = ProgramId(0);
    let mut file = Vec::new();
    Writer::create(&mut file).append(&[Record::Program(Program::default())]).unwrap();
    let (mut fold, mut copy, mut now_ns) = (Fold::new(id, 0, u64::MAX), Blocks::default(), 0);
    for parent in (0..CONTEXTS).map(ContextId) {
        fold.apply(0, Event::Context(Context { parent, label: Label::Backing }));
    }
    let mut lengths = vec![file.len()];
    for (number, action) in actions.iter().chain([&Action::Checkpoint]).enumerate() {
        now_ns += if matches!(action, Action::Wait) { 50_000_000 } else { 1 };
        for event in naive.act(number, action) {
            fold.apply(now_ns, event);
        }
        if matches!(action, Action::Checkpoint | Action::Resume) {
            let (mut records, mut changes) = (Vec::new(), Vec::new());
            fold.checkpoint(&mut records, &mut changes);
            changes.into_iter().for_each(|change| copy.replay(change));
            Writer::resume(&mut file, 0).append(&records).unwrap();
            lengths.push(file.len());
        }
        if matches!(action, Action::Resume) {
            let mut blocks = Blocks::default();
            copy.as_changes().for_each(|change| blocks.replay(change));
            fold = Fold::resume(id, &Trace::read(&file[..]).unwrap().programs[0], blocks);
        }
    }
    Writer::resume(&mut file, 0).append(&[Record::Finished(Finish::ByRecorder)]).unwrap();
    (file, lengths)
}

fn seeded(cases: u32) -> ProptestConfig {
    ProptestConfig {
        cases,
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..Default::default()
    }
}

proptest! {
    #![proptest_config(seeded(400))]

    #[test]
    fn the_fold_equals_a_naive_replay(actions in actions(300)) {
        let mut naive = Naive::default();
        let trace = Trace::read(&record(&actions, &mut naive).0[..]).unwrap();
        let program = &trace.programs[0];
        prop_assert_eq!(trace.state, State::Finished(Finish::ByRecorder));
        prop_assert_eq!(program.ticks.steps(StepSource::Optimizer), naive.steps);
        prop_assert!(program.pools.keys().eq(naive.allocated.keys()));

        let (mut tensors, mut highs) = (Vec::new(), BTreeMap::new());
        for entry in program.tensor_log.last().entries() {
            match entry {
                Entry::Made(descriptor) => tensors.push(Some(program.tensor_log.last().keyframe.descriptors[descriptor as usize])),
                Entry::Freed { ago, .. } => {
                    let number = tensors.len() - ago as usize;
                    prop_assert!(tensors[number].take().is_some());
                }
                _ => continue,
            }
            for pool in program.pools.keys().filter(|pool| pool.kind.holds_tensors()) {
                let alive = tensors.iter().flatten().filter(|descriptor| descriptor.pool == *pool);
                let high = highs.entry(*pool).or_insert(0);
                *high = alive.map(|descriptor| descriptor.size).sum::<u64>().max(*high);
            }
        }
        for (pool, high) in highs {
            prop_assert_eq!(high, bytes(&naive.peaks[&pool]), "the tensor log gives the same peak");
        }

        agree(program, &naive)?;
    }
}

fn agree(program: &memshim_trace::model::Program, naive: &Naive) -> Result<(), TestCaseError> {
    let mut live = naive.at_script_end.clone().unwrap_or(naive.contents());
    for (pool, state) in &program.pools {
        prop_assert_eq!(state.allocated, naive.allocated[pool]);
        prop_assert_eq!(state.missed_releases, 0);
        prop_assert_eq!(state.peak_bytes, bytes(&naive.peaks[pool]));
        prop_assert_eq!(&Contents::from_iter(state.peak()), &naive.peaks[pool]);
        prop_assert_eq!(
            Contents::from_iter(program.live(*pool)),
            live.remove(pool).unwrap_or_default()
        );
    }
    Ok(())
}

/// Thins `file` at the harshest level.
fn thinned(file: &[u8]) -> Vec<u8> {
    memshim_trace::thin::thin(|| Ok(file), || Ok(Vec::new()), 0).unwrap().output().clone()
}

proptest! {
    #![proptest_config(seeded(40))]

    #[test]
    fn thinning_twice_keeps_every_total_and_the_contents_of_every_peak(actions in actions(4000)) {
        let mut naive = Naive::default();
        let (file, _) = record(&actions, &mut naive);
        let [whole, thin] = [file.clone(), thinned(&thinned(&file))].map(|file| Trace::read(&file[..]).unwrap());
        let (whole, thin) = (&whole.programs[0], &thin.programs[0]);
        agree(thin, &naive)?;
        prop_assert_eq!(thin.ticks.steps(StepSource::Optimizer), naive.steps);
        prop_assert!(thin.history.points().len() < 140);
        let lowest = |program: &memshim_trace::model::Program, until_ns: u64| {
            let late = program.history.points().iter().filter(|point| point.end_ns > until_ns);
            let levels = late.flat_map(|point| &point.pools).flat_map(|pool| pool.levels.iter().map(|level| ((pool.pool, level.context), level)));
            levels.fold(BTreeMap::new(), |mut floors, (key, level)| {
                let floor = floors.entry(key).or_insert(level.floor);
                *floor = level.floor.floor(*floor);
                floors
            })
        };
        let middle_ns = thin.history.points()[thin.history.points().len() / 2..].first().map_or(0, |point| point.end_ns);
        let floors = lowest(whole, middle_ns);
        for (key, floor) in lowest(thin, middle_ns) {
            prop_assert_eq!(floor, floors[&key]);
        }
    }
}

proptest! {
    #![proptest_config(seeded(12))]

    #[test]
    fn a_trace_cut_at_any_byte_gives_every_whole_checkpoint(actions in actions(120)) {
        let (file, lengths) = record(&actions, &mut Naive::default());
        let totals = |trace: &Trace| -> Vec<_> {
            let pools = trace.programs.iter().flat_map(|program| &program.pools);
            pools.map(|(pool, state)| (*pool, state.allocated, state.peak())).collect()
        };
        for cut in 1..file.len() {
            let trace = Trace::read(&file[..cut]).unwrap();
            let State::Cut { at_byte } = trace.state else { panic!("{:?}", trace.state) };
            prop_assert!(at_byte <= cut as u64);
            if let Some(whole) = lengths.iter().copied().rfind(|length| *length <= cut) {
                prop_assert_eq!(at_byte, whole as u64);
                prop_assert_eq!(totals(&trace), totals(&Trace::read(&file[..whole]).unwrap()));
            }
        }
    }

    #[test]
    fn a_changed_byte_is_never_read_as_a_whole_trace(actions in actions(60), flip in 1..=255u8) {
        let (file, _) = record(&actions, &mut Naive::default());
        for at in 0..file.len() {
            let mut damaged = file.clone();
            damaged[at] ^= flip;
            if let Ok(trace) = Trace::read(&damaged[..]) {
                let (State::Cut { at_byte } | State::Damaged { at_byte }) = trace.state else {
                    panic!("byte {at} went unnoticed");
                };
                prop_assert!(at_byte <= at as u64);
            }
        }
    }
}

#[test]
fn thinning_keeps_a_spike_and_a_dip_of_one_event() {
    let context = ContextId(1);
    let toggle = |address, size| Action::Toggle { pool: Pool::HEAP, address, size, context };
    let mut actions = vec![toggle(0, 100)];
    for step in 0..20_000 {
        match step {
            7_777 => actions.extend([toggle(1, 5000), toggle(1, 0)]),
            13_333 => actions.extend([toggle(0, 0), toggle(0, 100)]),
            _ => actions.extend([toggle(2, 1), toggle(2, 0)]),
        }
        actions.push(Action::Step);
    }
    let trace = Trace::read(&record(&actions, &mut Naive::default()).0[..]).unwrap();
    let points = trace.programs[0].history.points();
    assert!((1024..=2048).contains(&points.len()));
    let mut steps = 0..points[0].ticks(StepSource::Optimizer);
    for point in &points[1..] {
        steps = steps.end..steps.end + point.ticks(StepSource::Optimizer);
        let has = |step| steps.contains(&step);
        let heap = &point.pools[0];
        assert_eq!(heap.high_bytes, if has(7_777) { 5100 } else { 101 });
        assert_eq!(heap.low_bytes, if has(13_333) { 0 } else { 100 });
        let floors: Vec<_> = heap.levels.iter().map(|level| level.floor).collect();
        assert_eq!(floors, if has(13_333) { vec![Amount::ZERO] } else { vec![] });
    }
}

#[test]
fn an_address_taken_twice_is_counted_as_a_missed_release() {
    let mut fold = Fold::new(ProgramId(0), 0, u64::MAX);
    let mut records = vec![Record::Program(Program::default())];
    for (size, checkpoint) in [(1, false), (20, true), (300, true)] {
        fold.apply(
            0,
            Event::Allocate { pool: Pool::HEAP, address: 8, size, context: ContextId::ROOT },
        );
        if checkpoint {
            fold.checkpoint(&mut records, &mut Vec::new());
        }
    }
    let mut trace = Trace::default();
    records.into_iter().for_each(|record| trace.apply(record).unwrap());
    let program = &trace.programs[0];
    assert_eq!(program.pools[&Pool::HEAP].missed_releases, 2);
    assert_eq!(program.live(Pool::HEAP), [(ContextId::ROOT, Amount::block(300))]);
}

#[test]
fn records_and_fields_from_a_newer_version_are_skipped() {
    let mut file = Vec::new();
    Writer::create(&mut file).append(&[]).unwrap();
    // Each record has its length in four bytes, its kind, and the length of its fields.
    let of_unknown_kind = [3, 0, 0, 0, 127, 1, 9];
    let finished_with_one_more_field = [5, 0, 0, 0, 19, 3, 0, 0, 42];
    let payload = [&of_unknown_kind[..], &finished_with_one_more_field].concat();
    memshim_trace::file::frames::write(&mut file, &lz4_flex::compress_prepend_size(&payload))
        .unwrap();
    let trace = Trace::read(&file[..]).unwrap();
    assert_eq!((trace.state, trace.skipped_records), (State::Finished(Finish::ByRecorder), 1));
}
