//! Follows autograd's graphs, to their nodes and to the tensors that those have saved.
//!
//! It uses torch's own getters in C. `_raw_saved_*` gives a saved tensor without unpacking it, so
//! no hook runs and no checkpoint is computed again.

use std::ffi::CStr;
use std::sync::OnceLock;

use memshim_trace::Map;
use memshim_trace::context::ContextId;

use super::paths::PathId;
use super::search::{MOST, Search};
use crate::allocator::{push, reserve};
use crate::context::python::objects::{Object, Objects};
use crate::context::torch::backward;
use crate::context::torch::tensor::Tensor;
use crate::peek::read;
use crate::symbols;

const NODE_OF: &CStr = c"_ZN5torch8autograd4impl14grad_fn_unsafeERKN2at6TensorE";
const META_OF: &CStr = c"_ZN5torch8autograd4impl17get_autograd_metaERKN2at10TensorBaseE";
/// Nodes have been owned through two kinds of pointer.
const WRAP: [&CStr; 2] = [
    c"_ZN5torch8autograd18functionToPyObjectERKSt10shared_ptrINS0_4NodeEE",
    c"_ZN5torch8autograd18functionToPyObjectERKN3c1013intrusive_ptrINS0_4NodeENS1_6detail34intrusive_target_default_null_typeIS3_EEEE",
];

/// An `AutogradMeta` is larger, and has its pointer to the node among these words.
const META_WORDS: usize = 10;

/// So many nodes are enough to see which operators recur.
const MOST_COUNTED: usize = 1 << 15;

/// The first field of a Python object that wraps one of C++.
const WRAPPED: usize = 16;

struct Torch {
    node_of: unsafe extern "C" fn(&usize) -> usize,
    meta_of: unsafe extern "C" fn(&usize) -> usize,
    wrap: unsafe extern "C" fn(usize) -> Option<Object>,
}

fn torch() -> Option<&'static Torch> {
    static TORCH: OnceLock<Option<Torch>> = OnceLock::new();
    let find = |name| symbols::hinted(name, "libtorch");
    // SAFETY: the mangled names fix the signatures. An `at::Tensor` is its `TensorImpl`'s address.
    let look_up = || unsafe {
        let wrap = WRAP.into_iter().find_map(find)?.function();
        Some(Torch { node_of: find(NODE_OF)?.function(), meta_of: find(META_OF)?.function(), wrap })
    };
    TORCH.get_or_init(look_up).as_ref()
}

pub fn has_graph(tensor: Tensor) -> bool {
    // SAFETY: the tensor is alive, and the function only reads two pointers.
    torch().is_some_and(|torch| unsafe { (torch.node_of)(&tensor.address()) } != 0)
}

/// A new reference. The `grad_fn` property could call the job's `__torch_function__`.
fn node_of(objects: Objects, tensor: Tensor) -> Option<Object> {
    let torch = torch()?;
    // SAFETY: the tensor has a node and so a meta, whose field with the node's address is the
    // smart pointer that `wrap` takes.
    unsafe {
        let (node, meta) = ((torch.node_of)(&tensor.address()), (torch.meta_of)(&tensor.address()));
        let field = (meta..)
            .step_by(8)
            .take(META_WORDS)
            .find(|field| node != 0 && read::<usize>(*field, 0) == node)?;
        objects.checked((torch.wrap)(field))
    }
}

/// The number of a node, which rises with each that a thread makes.
fn number_of(objects: Objects, node: Object) -> Option<u64> {
    let (_, getter) = node.getters().find(|(name, _)| *name == c"_sequence_nr")?;
    // SAFETY: the method returns an integer.
    objects.with(node, getter, |number| unsafe {
        (objects.python.api.PyLong_AsUnsignedLongLongMask)(number)
    })
}

pub fn follow(search: &mut Search) {
    let (objects, mut roots) = (search.objects, Vec::new());
    let mut uses = Map::<ContextId, u32>::default();
    let mut seen = Map::<usize, ()>::default();
    for (tensor, path) in std::mem::take(&mut search.tensors_with_graphs) {
        let mut own_number = None;
        walk(objects, tensor, &mut |node| {
            let number = number_of(objects, node);
            own_number = own_number.or(number);
            reserve(&mut seen, MOST_COUNTED)?;
            (search.goes_on() && seen.insert(address_of(node), ()).is_none()).then_some(())?;
            reserve(&mut uses, MOST_COUNTED)?;
            *uses.entry(number.and_then(backward::operator_of).unwrap_or_default()).or_default() +=
                1;
            Some(())
        });
        let order = roots.len();
        if search.goes_on() {
            push(&mut roots, (own_number, order, tensor, path), MOST);
        }
    }
    // A chain that grows belongs to the state that carries it, and not to the results that are made
    // from that. The state's operator is in the chain again and again. Failing that, the older first.
    let recurs = |number: u64| {
        backward::operator_of(number).and_then(|operator| uses.get(&operator)) > Some(&2)
    };
    roots.sort_unstable_by_key(|(number, order, ..)| {
        (number.filter(|number| !recurs(*number)), *order)
    });
    for (_, _, tensor, path) in roots {
        let Some(path) = search.goes_on().then(|| search.paths.graph_of(path)).flatten() else {
            return;
        };
        walk(objects, tensor, &mut |node| note(search, node, path));
    }
}

/// The object of a node that is written in C++ is made anew each time, so that cannot stand for it.
fn address_of(node: Object) -> usize {
    match node.is_instance_of_python() {
        true => node.address() + 1,
        // SAFETY: it begins with its pointer to the node.
        false => unsafe { read::<usize>(node.address(), WRAPPED) },
    }
}

/// Goes from a tensor's node to those before it, past each one for which `enter` returns `Some`.
fn walk(objects: Objects, tensor: Tensor, enter: &mut dyn FnMut(Object) -> Option<()>) {
    let (mut next, mut waiting) = (node_of(objects, tensor), Vec::new());
    while let Some(node) = next.take().or_else(|| waiting.pop()) {
        let edges =
            enter(node).and_then(|()| node.getters().find(|(name, _)| *name == c"next_functions"));
        if let Some((_, edges)) = edges {
            objects.with(node, edges, |edges| {
                let nodes =
                    objects.elements(edges).filter_map(|edge| objects.elements(edge).next());
                for node in nodes.filter(|node| node.class_name() != b"NoneType") {
                    match next {
                        None => next = Some(objects.keep(node)),
                        Some(_) => _ = push(&mut waiting, node, MOST).map(|()| objects.keep(node)),
                    }
                }
            });
        }
        objects.release(node);
    }
}

fn note(search: &mut Search, node: Object, path: PathId) -> Option<()> {
    let (objects, address) = (search.objects, address_of(node));
    (search.goes_on() && search.is_first_visit(address)).then_some(())?;
    search.paths.find(path, address, 0, false)?;
    for (name, getter) in node.getters() {
        if name.to_bytes().starts_with(b"_raw_saved_") {
            objects.with(node, getter, |saved| {
                let all = objects
                    .elements(saved)
                    .chain([saved])
                    .filter(|one| one.class_name().ends_with(b"SavedTensor"));
                // SAFETY: such an object points to a `SavedVariable`, which begins with its
                // tensor. One that has been released or packed has an undefined tensor.
                let inside =
                    |one: Object| unsafe { Tensor::at(read(read(one.address(), WRAPPED), 0)) };
                for tensor in all.filter_map(inside) {
                    search.note_tensor(path, tensor);
                }
            });
        }
    }
    Some(())
}
