//! Many calls as one run of `bucket.lua`, and its reply as an answer to each.

use std::io::Write;
use std::sync::LazyLock;

use ahash::AHashMap;
use redis::{Cmd, Script, Value};

use super::level::{Level, Terms};

const SOURCE: &str = include_str!("bucket.lua");
static SCRIPT: LazyLock<Script> = LazyLock::new(|| Script::new(SOURCE));

/// The most instructions in a run. Lua passes at most 8,000 values to a function, and an instruction answers four.
pub(super) const MAX_INSTRUCTIONS: usize = 1024;

/// Numbered as in the script.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Verb {
    Take,
    Check,
    /// A check whose refusal stops the commits that follow it.
    Gate,
    /// A take, if every gate before it passed.
    Commit,
    UpTo,
    /// A refund, or with a negative amount a charge.
    Add,
    Set,
    Lower,
    Pause,
}

/// What to do to a bucket.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) struct Op {
    pub(super) verb: Verb,
    /// In tokens, or for a pause in microseconds.
    pub(super) amount: f64,
    /// The balance that a take must leave. If negative, it may borrow.
    pub(super) keep: f64,
}

/// One operation on one bucket. A call is a list of instructions, which run with nothing between them.
#[derive(Debug)]
pub(super) struct Instruction {
    pub(super) key: String,
    pub(super) terms: Terms,
    pub(super) op: Op,
}

#[derive(Clone, Copy, Debug)]
pub(super) struct Report {
    /// 1 or 0 for a request that is granted or refused, and the tokens taken for [`Verb::UpTo`].
    pub(super) got: u64,
    /// The bucket after the instruction.
    pub(super) level: Level,
}

/// One read and one write of a bucket, with instructions between them.
struct Visit<'a> {
    instruction: &'a Instruction,
    /// Indices into [`Run::repeats`].
    first: usize,
    last: usize,
}

/// The same instruction so many times over, which the script decides with one division.
struct Repeat {
    op: Op,
    times: u16,
    visit: usize,
    next: Option<usize>,
}

/// Calls merged into one script run. Calls on one key keep their order.
pub(super) struct Run<'a> {
    visits: Vec<Visit<'a>>,
    repeats: Vec<Repeat>,
    /// For each instruction of each call, its repeat and its place in that.
    places: Vec<(usize, u16)>,
}

impl<'a> Run<'a> {
    pub(super) fn new(calls: impl ExactSizeIterator<Item = &'a [Instruction]>) -> Self {
        let count = calls.len();
        let mut run = Self {
            visits: Vec::with_capacity(count),
            repeats: Vec::with_capacity(count),
            places: Vec::with_capacity(count),
        };
        // The latest visit to each key, if more instructions may join it.
        let mut open = AHashMap::with_capacity(if count > 1 { count } else { 0 });
        for call in calls {
            for instruction in call {
                let new = run.visits.len();
                let visit = if count == 1 || call.len() > 1 {
                    open.remove(&*instruction.key);
                    new
                } else {
                    let latest = open.entry(&*instruction.key).or_insert(new);
                    if *latest != new && run.terms_of(*latest) != instruction.terms {
                        *latest = new;
                    }
                    *latest
                };
                run.push(visit, instruction);
            }
        }
        run
    }

    fn terms_of(&self, visit: usize) -> Terms {
        self.visits[visit].instruction.terms
    }

    /// Adds `instruction` to a visit, which is a new one if `visit` is past the end.
    fn push(&mut self, visit: usize, instruction: &'a Instruction) {
        let new = self.repeats.len();
        if let Some(Visit { last, .. }) = self.visits.get_mut(visit) {
            let repeat = &mut self.repeats[*last];
            if repeat.op == instruction.op
                && matches!(instruction.op.verb, Verb::Take | Verb::Check)
            {
                self.places.push((*last, repeat.times));
                repeat.times += 1;
                return;
            }
            (repeat.next, *last) = (Some(new), new);
        } else {
            self.visits.push(Visit { instruction, first: new, last: new });
        }
        self.places.push((new, 0));
        self.repeats.push(Repeat { op: instruction.op, times: 1, visit, next: None });
    }

    /// The repeats in the order that the script runs them.
    fn in_order(&self) -> impl Iterator<Item = usize> {
        let chain =
            |first: usize| std::iter::successors(Some(first), |&index| self.repeats[index].next);
        self.visits.iter().flat_map(move |visit| chain(visit.first))
    }

    /// The command, with the script named by its digest or sent `in_full`.
    pub(super) fn command(&self, in_full: bool, clock_micros: Option<u64>) -> Cmd {
        let mut program = Vec::with_capacity(64 + 21 * self.repeats.len());
        let mut current = None;
        for index in self.in_order() {
            let Repeat { op, times, visit, next } = self.repeats[index];
            let terms = self.terms_of(visit);
            let new_quota = current.replace(terms) != Some(terms);
            program.push(op.verb as u8);
            program.extend(times.to_le_bytes());
            program.extend([u8::from(next.is_some()), u8::from(new_quota)]);
            program.extend(op.amount.to_le_bytes());
            program.extend(op.keep.to_le_bytes());
            if new_quota {
                for number in [terms.capacity, terms.gain, terms.period] {
                    program.extend((number as f64).to_le_bytes());
                }
                // Writing to a vector cannot fail.
                let _ = write!(program, "{}\0{}\0", terms.capacity, terms.rate());
            }
        }
        let keys = self.visits.iter().map(|visit| &visit.instruction.key);
        let bytes = 64 + program.len() + keys.clone().map(String::len).sum::<usize>();
        let mut command = Cmd::with_capacity(5 + keys.len(), bytes);
        match in_full {
            true => command.arg("EVAL").arg(SOURCE),
            false => command.arg("EVALSHA").arg(SCRIPT.get_hash()),
        };
        command.arg(keys.len());
        for key in keys {
            command.arg(key);
        }
        command.arg(&*program).arg(clock_micros);
        command
    }

    /// The answer to every instruction of every call in turn, or the text of its key's error. `None` if
    /// the reply is not the script's.
    pub(super) fn answers<'r>(
        &self,
        reply: &'r Value,
    ) -> Option<impl Iterator<Item = Result<Report, &'r str>>> {
        let [Value::BulkString(packed), faults @ ..] = reply.as_sequence()? else { return None };
        let (numbers, _) = packed.as_chunks::<8>();
        let (rows, _) = numbers.as_chunks::<4>();
        if rows.len() != self.repeats.len() {
            return None;
        }
        let mut row_of = vec![[0.0; 4]; rows.len()];
        for (index, row) in self.in_order().zip(rows) {
            row_of[index] = row.map(f64::from_le_bytes);
        }
        let mut fault_of = AHashMap::new();
        for fault in faults.chunks(2) {
            let [Value::Int(visit), Value::BulkString(text)] = fault else { return None };
            fault_of.insert(*visit - 1, str::from_utf8(text).ok()?);
        }
        Some(self.places.iter().map(move |&(index, place)| {
            let Repeat { op, visit, .. } = self.repeats[index];
            if let Some(text) = fault_of.get(&(visit as i64)) {
                return Err(*text);
            }
            let [got, tokens, fraction, paused] = row_of[index];
            let level =
                Level::new(self.terms_of(visit), tokens as i64, fraction as u64, paused as u64);
            // The first `got` of a repeat were granted, and the level is what the last one left.
            let (n, later) = (op.amount as u64, (got as u64).checked_sub(u64::from(place) + 1));
            Ok(match (op.verb, later) {
                (Verb::Take, Some(later)) => Report { got: 1, level: level.plus(later * n) },
                (Verb::Take, None) => Report { got: 0, level },
                (Verb::Check, _) => Report { got: later.is_some().into(), level },
                _ => Report { got: got as u64, level },
            })
        }))
    }
}
