//! Failures that no request can be made to cause from outside.

use std::path::Path;

use super::*;
use crate::generate::Generator;
use crate::text::ReplyParser;
use crate::{GenerateOptions, LoadOptions};

const CONTEXT: usize = 64;

fn model() -> Model {
    let options = LoadOptions { threads: Some(1), context: Some(CONTEXT), time_kernels: false, ..Default::default() };
    Model::load(Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/fixtures/oracle/qwen35.gguf"), &options).unwrap()
}

/// Its prompt is not checked against the model's context, so one that is too long fails a whole pass.
fn stream(model: &Model, len: u32) -> Stream {
    let mut options = GenerateOptions { max_tokens: Some(12), ..Default::default() };
    options.sampler.seed = Some(3);
    let prompt = (0..len).map(|at| (len + at * 7) % 256).collect();
    let parser = ReplyParser::new("", &[], "");
    let mut generator =
        Generator::with_parser(model.tokenizer().unwrap(), usize::MAX, prompt, &options, parser).unwrap();
    generator.forbid_ends(model.tokenizer().unwrap());
    Stream::new(model, generator, model.sequence())
}

fn finish(scheduler: &mut Scheduler<'_>, streams: &mut [&mut Stream]) {
    while !streams.iter().all(|stream| stream.has_ended()) {
        scheduler.step(streams);
    }
}

fn tokens_alone(model: &Model, len: u32) -> Vec<u32> {
    let mut alone = stream(model, len);
    finish(&mut Scheduler::in_memory(model, &EngineOptions::default()), &mut [&mut alone]);
    assert_eq!(alone.generator.written(), 12);
    alone.generator.tokens().to_vec()
}

fn error(stream: &mut Stream) -> String {
    stream.generator.ending.take().unwrap().unwrap_err().to_string()
}

#[test]
fn a_pass_that_fails_as_a_whole_ends_only_the_stream_at_fault() {
    let model = model();
    let mut scheduler = Scheduler::in_memory(&model, &EngineOptions::default());
    let [mut writing, mut at_fault, mut reading] = [10, CONTEXT as u32 + 1, 20].map(|len| stream(&model, len));
    (0..3).for_each(|_| scheduler.step(&mut [&mut writing]));
    finish(&mut scheduler, &mut [&mut writing, &mut at_fault, &mut reading]);
    assert!(error(&mut at_fault).contains("do not fit") && writing.suspect);
    assert_eq!(writing.generator.tokens(), tokens_alone(&model, 10));
    assert_eq!(reading.generator.tokens(), tokens_alone(&model, 20));
}

#[test]
fn a_panic_in_a_draw_ends_only_its_own_stream() {
    let model = model();
    let mut scheduler = Scheduler::in_memory(&model, &EngineOptions::default());
    let [mut sound, mut at_fault] = [10, 20].map(|len| stream(&model, len));
    scheduler.step(&mut [&mut sound, &mut at_fault]);
    // A row that is too short is indexed out of bounds.
    at_fault.take_logits(&model, &[0.0]);
    finish(&mut scheduler, &mut [&mut sound, &mut at_fault]);
    assert!(error(&mut at_fault).contains("panicked"));
    assert_eq!(sound.generator.tokens(), tokens_alone(&model, 10));
}

#[test]
fn a_failed_allocation_empties_the_cache_and_ends_a_stream_only_when_it_is_alone() {
    let model = model();
    let no_memory = || Error::Io { context: "no memory".into(), source: std::io::ErrorKind::OutOfMemory.into() };
    let mut scheduler = Scheduler::in_memory(&model, &EngineOptions::default());
    let [mut cached, mut older, mut younger] = [30, 10, 20].map(|len| stream(&model, len));
    finish(&mut scheduler, &mut [&mut cached]);
    scheduler.retire(&mut cached);
    (0..3).for_each(|_| scheduler.step(&mut [&mut older, &mut younger]));
    let claims = [&older, &younger].map(|stream| scheduler.claim(stream));
    assert!(scheduler.cache_bytes() > 0);

    scheduler.recover(&mut [&mut older, &mut younger], &claims, no_memory());
    assert_eq!(scheduler.cache_bytes(), 0);
    scheduler.step(&mut [&mut older, &mut younger]);
    assert!(!older.is_waiting_for_room() && younger.is_waiting_for_room());
    scheduler.recover(&mut [&mut older], &claims[..1], no_memory());
    finish(&mut scheduler, &mut [&mut older, &mut younger]);
    assert!(error(&mut older).contains("no memory"));
    assert_eq!(younger.generator.tokens(), tokens_alone(&model, 20));
}
