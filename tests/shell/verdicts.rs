//! The reports begin with a verdict, and give each reason once.

use serde_json::json;
use widelane::Isa;

use crate::common::{EVERY_TYPE, altered, fixture};
use crate::user::{LLAMA, TEMPLATE, User, model_with, plain_model};

#[track_caller]
fn assert_verdict(report: &str, start: &str, reason: &str) {
    assert!(report.starts_with(&format!("verdict: {start}")) && report.matches(reason).count() == 1, "{report}");
}

#[test]
fn the_dispatch_report_says_what_to_change() {
    let user = || User::new().with("WIDELANE_MODEL", fixture(EVERY_TYPE).to_str().unwrap());
    let report = |user: User, flags: &str| {
        user.run(&format!("dispatch-report --widest --offload none {flags}")).text().to_owned()
    };
    let widest = Isa::available().pop().unwrap();
    assert_verdict(&report(user(), ""), "good", "nothing needs changing");
    assert_verdict(&report(user(), "--isa scalar"), "held back by [", "--isa scalar");
    assert_verdict(&report(user(), "--batch 1"), "prompts are slow", "token by token");
    assert_verdict(&report(user(), "--memory 72 -c 4096"), "slow", "lack of memory");
    let without = user().with("WIDELANE_WITHOUT_KERNELS", &format!("Q6_K:prefill:{widest},Q4_K:prefill:{widest}"));
    assert_verdict(&report(without, ""), "a job misses", &format!("no {widest} kernel"));
}

#[test]
fn inspect_says_whether_a_model_runs_here() {
    let user = User::with_model();
    let report = |flags: &str| user.run(&format!("inspect {flags}")).text().to_owned();
    assert_verdict(&report("--memory 1000"), "runs here, with its context", "memory: ");
    assert_verdict(&report("--memory 100 -c 9000000"), "cannot be run with a context", "lower --context");
    let long = altered(LLAMA, |parts| parts.metadata.insert("llama.context_length", 9_000_000_u32));
    assert_verdict(&report(&format!("--memory 100 {}", long.display())), "runs here, but", "--kv q8");
    let unknown = altered(LLAMA, |parts| parts.metadata.insert("general.architecture", "novel"));
    assert_verdict(&report(unknown.to_str().unwrap()), "cannot be run", "the architecture `novel`");
}

#[test]
fn inspect_says_whether_tools_and_thinking_work() {
    let user = User::new();
    let works = |model: Vec<u8>| {
        user.write("m.gguf", model);
        let abilities = &user.run("inspect --json m.gguf").json()["abilities"];
        json!(["chat", "tools", "thinking"].map(|name| &abilities[name]["works"]))
    };
    assert_eq!(works(plain_model()), json!([false, false, false]));
    assert_eq!(works(model_with(TEMPLATE)), json!([true, false, false]));
    let shows_tools = format!("{{{{ tools | tojson if tools }}}}{TEMPLATE}");
    assert_eq!(works(model_with(&shows_tools)), json!([true, false, false]));
    let able = shows_tools + "{# <tool_call> </think> #}{{ '<think>' if enable_thinking }}";
    assert_eq!(works(model_with(&able)), json!([true, true, true]));
    assert!(user.run("inspect m.gguf").text().contains("\ntools: yes\nthinking: yes; --thinking turns it on or off\n"));
}

#[test]
fn a_profile_begins_with_a_verdict_for_each_phase() {
    let done = User::with_model().run("bench chat.gguf --widest -t 1 -p 8 -n 2 -r 1 -c 0 --profile");
    let lines: Vec<&str> = done.text().lines().collect();
    assert!(lines[0].starts_with("verdict: prefill ") && lines[1].starts_with("verdict: decode "), "{done:?}");
}

#[test]
fn a_profile_blames_a_lack_of_memory_before_anything_else() {
    let user = User::new().with("WIDELANE_MODEL", fixture(EVERY_TYPE).to_str().unwrap());
    let done = user.run("bench --widest --offload none --memory 72 -c 4096 -t 1 -p 8 -n 2 -r 1 --profile");
    assert_verdict(done.text(), "slow", "lack of memory");
}
