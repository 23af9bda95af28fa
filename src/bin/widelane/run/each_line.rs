//! `widelane run --each-line`: every line of input gets one answer, in the same order.
//!
//! Lines are read on a thread of their own. So the input may be endless, and a program may wait for each answer before
//! it writes the next line.

use std::collections::VecDeque;
use std::time::Instant;

use serde_json::json;
use widelane::{Answer, Batch};

use super::{Job, summary};
use crate::output::{Failure, Outcome, print, print_json};
use crate::prompt::{Lines, joined};

/// While one answer goes on and on, at most this many lines for each parallel answer wait behind it to be printed.
const MOST_WAITING: usize = 256;

/// A line whose answer has not been printed yet.
struct Line {
    /// From 1.
    number: usize,
    text: String,
    output: String,
    state: State,
}

enum State {
    /// The model is not asked, but the line keeps its place in the output.
    Blank,
    /// With its number in the batch.
    Running(usize),
    Ended(widelane::Result<Answer>),
}

#[derive(Default)]
struct Tally {
    lines: usize,
    failures: usize,
    tokens: usize,
    has_warned_of_line_breaks: bool,
}

pub fn answer(job: &Job, lines: Lines, question: Option<&str>) -> Outcome {
    let mut batch = Batch::new(&job.model, job.draft.as_ref(), &job.engine)?;
    if let Some(template) = &job.template {
        batch.set_chat_template(template.clone());
    }
    let (started, parallel) = (Instant::now(), job.args.parallel);
    let arrivals = lines.read_ahead(parallel.min(MOST_WAITING));
    let (mut waiting, mut tally, mut input) = (VecDeque::new(), Tally::default(), Ok(()));
    loop {
        while batch.unfinished() < parallel && waiting.len() < parallel.saturating_mul(MOST_WAITING) {
            // Only with nothing to do is it right to wait for input.
            match if waiting.is_empty() { arrivals.recv().ok() } else { arrivals.try_recv().ok() } {
                Some(Ok(text)) => {
                    tally.lines += 1;
                    let state = start(job, &mut batch, &text, question);
                    waiting.push_back(Line { number: tally.lines, text, output: String::new(), state });
                }
                Some(Err(failure)) => input = Err(failure),
                None => break,
            }
        }
        if waiting.is_empty() {
            break;
        }
        for (number, answer) in batch.step(|number, event| running(&mut waiting, number).output += job.shown(event)) {
            running(&mut waiting, number).state = State::Ended(answer);
        }
        while let Some(line) = waiting.pop_front_if(|line| !matches!(line.state, State::Running(_))) {
            print_line(job, line, &mut tally)?;
        }
    }
    input?;
    let Tally { lines, failures, tokens, .. } = tally;
    if failures > 0 {
        return Err(Failure::Error(format!("{failures} of the {lines} lines have no answer")));
    }
    let seconds = started.elapsed().as_secs_f64();
    tracing::info!("answered {lines} lines in {seconds:.1} s, writing {:.1} tokens a second", tokens as f64 / seconds);
    Ok(())
}

fn start(job: &Job, batch: &mut Batch, text: &str, question: Option<&str>) -> State {
    if text.trim().is_empty() {
        return State::Blank;
    }
    let request = job.request(joined([text].into_iter().chain(question)));
    batch.push(&request).map_or_else(|error| State::Ended(Err(error)), State::Running)
}

fn running(waiting: &mut VecDeque<Line>, number: usize) -> &mut Line {
    let line = waiting.iter_mut().find(|line| matches!(line.state, State::Running(own) if own == number));
    line.expect("a line waits until its answer has ended")
}

fn print_line(job: &Job, line: Line, tally: &mut Tally) -> Outcome {
    let (mut object, outcome) = match line.state {
        State::Ended(Ok(answer)) => {
            tally.tokens += answer.ids.len();
            (summary::of(&answer, &line.output, job.load_time), job.check_end(&answer))
        }
        State::Ended(Err(error)) => (json!({"text": ""}), Err(error.into())),
        State::Blank | State::Running(_) => (json!({"text": "", "skipped": true}), Ok(())),
    };
    (object["line"], object["prompt"]) = (json!(line.number), json!(line.text));
    let mut output = line.output;
    if let Err(Failure::Error(message)) = outcome {
        tracing::error!("line {}: {message}", line.number);
        tally.failures += 1;
        object["error"] = json!(message);
        output.clear();
    }
    if job.args.json {
        return print_json(&object);
    }
    if output.contains('\n') && !std::mem::replace(&mut tally.has_warned_of_line_breaks, true) {
        tracing::warn!("the answer to line {} has several lines; --json keeps each answer on one", line.number);
    }
    print(&(output + "\n"))
}
