//! The calls and values of an executor, and what each is kept for.
//!
//! A value is kept while some front holds it or some call is to read it. A call with a large result is kept for as long as
//! that may be needed, and with it all that it was made from: so a lost value can be made again, through any number of steps.

use std::sync::Arc;

use apollo_shared::model::ids::{FileId, HostId, TaskId};
use apollo_shared::stored::record::TaskState;
use apollo_shared::wire::calls::python::Reply;
use apollo_shared::wire::calls::{Body, Failure, Order, Stored, Value};

use super::{Agent, DEEPEST, Effect, Front};
use crate::plan::call_place;

/// Past this many bytes of calls and arguments that are kept to be run again, a new result cannot be made again.
const MOST_RECIPE_BYTES: usize = 256 << 20;
/// This many bytes on the client's disk count as one in its memory.
const DISK_PER_MEMORY: usize = 16;

pub type NodeId = u64;

/// How a node's value can be had.
pub enum Recipe {
    None,
    Call {
        task: TaskId,
        body: Body,
        needs: Arc<[NodeId]>,
    },
    /// A file of the client's.
    File(String, Box<Stored>),
}

pub enum State {
    /// The call has its first so many values.
    Blocked(usize),
    Queued,
    Sent,
    Uploading,
    Has(Value),
    Failed(Failure),
    /// The value has been freed or lost, or has yet to be uploaded.
    Dropped,
}

/// Who is to hear of a call's first end.
#[derive(Clone, Copy)]
pub struct Owner {
    pub front: Front,
    pub id: u64,
    pub is_mapped: bool,
}

/// A front, its ticket, and its number for the value that it asks for.
pub type Fetch = (Front, u64, u64);

#[derive(Default)]
struct Interest {
    /// The calls that are blocked on the node.
    calls: Vec<NodeId>,
    fetches: Vec<Fetch>,
    /// The hosts that have fetched the value for a caller, of which the manager knows nothing.
    copies: Vec<HostId>,
}

pub struct Node {
    pub recipe: Recipe,
    pub state: State,
    pub owner: Option<Owner>,
    pub depth: u8,
    /// How many handles there are to it, how many calls are to read it, and how many recipes name it.
    pub holds: u32,
    pub readers: u32,
    pub heirs: u32,
    /// Its share of [`Agent::recipe_bytes`].
    counted: usize,
    interest: Option<Box<Interest>>,
}

impl Node {
    pub fn new(recipe: Recipe, state: State) -> Self {
        Self { recipe, state, owner: None, depth: 0, holds: 0, readers: 0, heirs: 0, counted: 0, interest: None }
    }

    pub fn task(&self) -> Option<TaskId> {
        if let Recipe::Call { task, .. } = self.recipe { Some(task) } else { None }
    }

    pub fn needs(&self) -> Arc<[NodeId]> {
        if let Recipe::Call { needs, .. } = &self.recipe { needs.clone() } else { Arc::default() }
    }

    pub fn value(&self) -> Option<&Value> {
        if let State::Has(value) = &self.state { Some(value) } else { None }
    }

    /// What it costs to keep the node so that it, or what was made from it, can be made again.
    fn upkeep(&self) -> usize {
        match (&self.recipe, self.value()) {
            (Recipe::Call { body, needs, .. }, _) => body.len() + (1 + needs.len()) * size_of::<Self>(),
            (Recipe::File(_, stored), _) => stored.size.0 as usize / DISK_PER_MEMORY,
            (Recipe::None, Some(Value::Inline(bytes))) => bytes.len(),
            (Recipe::None, _) => 0,
        }
    }

    /// Whether it is a call that counts among the readers of its values.
    fn is_pending(&self) -> bool {
        matches!(self.state, State::Blocked(_) | State::Queued | State::Sent)
    }
}

impl Agent {
    pub(super) fn add(&mut self, node: Node) -> NodeId {
        self.last_node += 1;
        self.nodes.insert(self.last_node, node);
        self.last_node
    }

    /// Changes what a node is kept for.
    pub(super) fn change(&mut self, id: NodeId, change: impl FnOnce(&mut Node)) {
        if let Some(node) = self.nodes.get_mut(&id) {
            change(node);
            self.unneeded.extend((node.holds == 0 && node.readers == 0).then_some(id));
        }
    }

    pub(super) fn hold(&mut self, front: Front, id: u64, node: NodeId) {
        self.change(node, |node| node.holds += 1);
        if let Some(replaced) = self.speaker(front).handles.insert(id, node) {
            self.change(replaced, |node| node.holds -= 1);
        }
    }

    /// Has the node's value made or uploaded, if it has none. So are those that it needs, all at once.
    fn demand(&mut self, first: NodeId) {
        let mut open = vec![first];
        while let Some(id) = open.pop() {
            let Some(node) = self.nodes.get_mut(&id).filter(|node| matches!(node.state, State::Dropped)) else {
                continue;
            };
            match &node.recipe {
                &Recipe::Call { task, ref needs, .. } => {
                    let needs = needs.clone();
                    (node.state, node.depth) = (State::Blocked(0), DEEPEST);
                    needs.iter().for_each(|&need| self.change(need, |need| need.readers += 1));
                    open.extend(needs.iter());
                    self.set_state(task, TaskState::Waiting);
                    self.unblocked.push_back(id);
                }
                Recipe::File(path, stored) => {
                    self.effects.push(Effect::Upload(id, path.clone(), Stored::clone(stored)));
                    node.state = State::Uploading;
                }
                Recipe::None => {
                    let reason = "a value was lost with its host, and what it was made from is no longer kept";
                    self.on_failure(id, Failure::Error(reason.into()));
                }
            }
        }
    }

    /// Queues a call that has all its values, or fails it, or has it wait for the first that it lacks.
    fn advance(&mut self, id: NodeId) {
        let Some(node @ &Node { state: State::Blocked(from), .. }) = self.nodes.get(&id) else { return };
        let needs = node.needs();
        if from == 0 {
            needs.iter().for_each(|&need| self.demand_if_dropped(need));
        }
        for (position, &need) in needs.iter().enumerate().skip(from) {
            self.demand_if_dropped(need);
            match self.nodes.get_mut(&need) {
                Some(Node { state: State::Has(_), .. }) | None => {}
                Some(Node { state: State::Failed(failure), .. }) => {
                    let failure = failure.clone();
                    return self.end_untried(id, failure, TaskState::Skipped);
                }
                Some(need) => {
                    need.interest.get_or_insert_default().calls.push(id);
                    return self.change(id, |node| node.state = State::Blocked(position));
                }
            }
        }
        self.queue(id);
    }

    fn demand_if_dropped(&mut self, id: NodeId) {
        if self.nodes.get(&id).is_some_and(|node| matches!(node.state, State::Dropped)) {
            self.demand(id);
        }
    }

    /// Ends a call that the manager has not ended, and tells that.
    pub(super) fn end_untried(&mut self, id: NodeId, failure: Failure, state: TaskState) {
        if let Some(task) = self.nodes.get(&id).filter(|node| node.is_pending()).and_then(Node::task) {
            self.unsend(task);
            self.set_state(task, state);
            self.order(Order::End(task.0..task.0 + 1, state));
            self.on_failure(id, failure);
        }
    }

    pub(super) fn on_ended(&mut self, task: TaskId, result: Result<Value, Failure>) {
        match (self.unsend(task), result) {
            (Some(id), Ok(value)) => {
                self.set_state(task, TaskState::Succeeded);
                self.on_value(id, value);
            }
            (Some(id), Err(failure)) => {
                self.set_state(
                    task,
                    if failure == Failure::Cancelled { TaskState::Cancelled } else { TaskState::Failed },
                );
                self.on_failure(id, failure);
            }
            (None, Ok(Value::Stored(stored))) if !self.by_digest.contains_key(&stored.digest) => {
                self.order(Order::Free(*stored))
            }
            (None, _) => {}
        }
    }

    pub(super) fn on_returned(&mut self, task: TaskId, lost: &[FileId]) {
        let Some(id) = self.unsend(task) else {
            // Its release has crossed the news of its end, so the manager holds it back for nothing.
            let (step, position) = call_place(task);
            let state = self.functions.get(step.index()).and_then(|it| it.states.get(position as usize));
            if let Some(&state) = state.filter(|&&state| state != TaskState::Waiting) {
                self.order(Order::End(task.0..task.0 + 1, state));
            }
            return;
        };
        for &need in self.nodes.get(&id).map(Node::needs).unwrap_or_default().iter() {
            self.on_lost(need, |stored| lost.contains(&stored.file()));
        }
        self.block(id);
    }

    pub(super) fn block(&mut self, id: NodeId) {
        self.change(id, |node| node.state = State::Blocked(0));
        self.unblocked.push_back(id);
    }

    pub(super) fn on_lost(&mut self, id: NodeId, is_lost: impl Fn(&Stored) -> bool) {
        if self.nodes.get(&id).and_then(|node| node.value()?.stored()).is_some_and(is_lost) {
            self.drop_value(id);
        }
    }

    fn drop_value(&mut self, id: NodeId) {
        let Some(node) = self.nodes.get_mut(&id) else { return };
        if let State::Has(Value::Stored(mut stored)) = std::mem::replace(&mut node.state, State::Dropped) {
            stored.holders.extend(node.interest.iter_mut().flat_map(|interest| interest.copies.drain(..)));
            if !matches!(node.recipe, Recipe::File(..)) {
                self.by_digest.remove(&stored.digest);
            }
            self.order(Order::Free(*stored));
        }
    }

    pub(super) fn on_value(&mut self, id: NodeId, mut value: Value) {
        let Some(node) = self.nodes.get_mut(&id) else { return };
        if let Value::Stored(stored) = &mut value {
            // A caller has stored the same bytes once more.
            let others = node.value().and_then(Value::stored).into_iter().flat_map(|known| &known.holders);
            stored.holders.extend(Vec::from_iter(others.filter(|&host| !stored.holders.contains(host))));
            self.by_digest.insert(stored.digest, id);
        }
        let inline = if let Value::Inline(bytes) = &value { Some(bytes.clone()) } else { None };
        self.conclude(id, State::Has(value), Ok(inline));
    }

    pub(super) fn on_failure(&mut self, id: NodeId, failure: Failure) {
        self.conclude(id, State::Failed(failure.clone()), Err(failure));
    }

    /// Gives a node its value or its failure, and tells all who wait for that.
    fn conclude(&mut self, id: NodeId, state: State, told: Result<Option<Body>, Failure>) {
        let Some(node) = self.nodes.get_mut(&id) else { return };
        let (needs, was_pending, owner, is_large) =
            (node.needs(), node.is_pending(), node.owner.take(), told == Ok(None));
        let (calls, fetches) =
            node.interest.as_mut().map(|it| (it.calls.split_off(0), it.fetches.split_off(0))).unzip();
        node.state = state;
        if was_pending {
            if is_large && node.counted == 0 && self.recipe_bytes < MOST_RECIPE_BYTES {
                node.counted = node.upkeep();
                self.recipe_bytes += node.counted;
            } else if !is_large || node.counted == 0 {
                self.drop_recipe(id);
            }
            needs.iter().for_each(|&need| self.change(need, |need| need.readers -= 1));
        }
        if let Some(Owner { front, id: own, is_mapped }) = owner.filter(|owner| self.knows(owner.front)) {
            self.reply(front, Reply::Done(own, told));
            if is_mapped && !is_large {
                self.free(front, own..own + 1);
            }
        }
        self.unblocked.extend(calls.into_iter().flatten());
        fetches.into_iter().flatten().for_each(|fetch| self.await_value(id, fetch));
        self.change(id, |_| {});
    }

    fn drop_recipe(&mut self, id: NodeId) {
        let Some(node) = self.nodes.get_mut(&id) else { return };
        let recipe = std::mem::replace(&mut node.recipe, Recipe::None);
        self.recipe_bytes -= std::mem::take(&mut node.counted);
        match recipe {
            Recipe::Call { needs, .. } => needs.iter().for_each(|&need| self.change(need, |need| need.heirs -= 1)),
            Recipe::File(path, stored) => {
                self.by_digest.remove(&stored.digest);
                self.effects.push(Effect::Remove(path));
            }
            Recipe::None => {}
        }
    }

    /// Answers a fetch, now or once the value is there again.
    pub(super) fn await_value(&mut self, id: NodeId, fetch @ (front, ticket, own): Fetch) {
        self.demand_if_dropped(id);
        let Some(node) = self.nodes.get_mut(&id) else { return };
        let answer = match (&node.state, front) {
            (State::Has(Value::Stored(stored)), None) => {
                return self.effects.push(Effect::Download { ticket, id: own, stored: Stored::clone(stored) });
            }
            (State::Has(value), _) => {
                let (value, copies) = (value.clone(), &mut node.interest.get_or_insert_default().copies);
                copies.extend(front.map(|caller| caller.host).filter(|host| !copies.contains(host)));
                Ok(value)
            }
            (State::Failed(Failure::Error(reason)), _) => Err(reason.clone()),
            (State::Failed(_), _) => Err("it was lost with its host, and its call failed when it was run again".into()),
            _ => return node.interest.get_or_insert_default().fetches.push(fetch),
        };
        self.reply(front, Reply::Answer(ticket, answer));
    }

    /// Frees a node's value and then the node, as far as nothing needs them.
    fn collect(&mut self, id: NodeId) {
        let is_idle = |node: &Node| !node.is_pending() && !matches!(node.state, State::Uploading);
        let Some(node) = self.nodes.get_mut(&id).filter(|it| is_idle(it) && it.holds == 0 && it.readers == 0) else {
            return;
        };
        if node.counted == 0 {
            node.counted = node.upkeep();
            self.recipe_bytes += node.counted;
        }
        if node.heirs == 0 {
            self.drop_value(id);
            self.drop_recipe(id);
            self.nodes.remove(&id);
        } else if node.value().is_some_and(|value| value.stored().is_some()) && !matches!(node.recipe, Recipe::None) {
            self.drop_value(id);
        }
    }

    pub(super) fn settle(&mut self) {
        while let Some(id) = self.unblocked.pop_front() {
            self.advance(id);
        }
        while let Some(id) = self.unneeded.pop() {
            self.collect(id);
        }
    }
}
