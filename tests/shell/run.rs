//! `run`: where its prompt comes from, `--each-line`, and what people type from habit.

use std::io::{BufRead, BufReader, Write};
use std::process::Stdio;

use serde_json::{Value, json};

use crate::user::{Done, User};

const RUN: &str = "run --json --widest -t 1 --temp 1 --seed 3 -n 6";

/// What depends on the prompt's every token.
fn answer(summary: &Value) -> [&Value; 4] {
    ["prompt_tokens", "ids", "text", "finish_reason"].map(|field| &summary[field])
}

fn objects(done: &Done) -> Vec<Value> {
    done.stdout.lines().map(|line| serde_json::from_str(line).unwrap()).collect()
}

#[test]
fn the_file_and_piped_input_come_before_the_question() {
    let user = User::with_model();
    user.write("file.txt", "\u{feff}File");
    for (input, words, prompt) in [
        ("Piped\n", "Why?", "Piped\n\nWhy?"),
        ("Piped", "-f file.txt Why?", "File\n\nPiped\n\nWhy?"),
        ("Piped", "-f - -p Why?", "Piped\n\nWhy?"),
        ("Piped", "-f file.txt -p Why?", "File\n\nWhy?"),
        ("Piped", "", "Piped"),
        ("", "Why?", "Why?"),
        ("", "chat.gguf Why?", "Why?"),
        ("Piped", "chat.gguf", "Piped"),
        ("", "-m chat.gguf chat.gguf", "chat.gguf"),
    ] {
        let expected = user.run(&format!("{RUN} -p '{prompt}'")).json();
        assert_eq!(answer(&user.pipe(input, &format!("{RUN} {words}")).json()), answer(&expected), "{words}");
    }
    user.write("empty.txt", "");
    user.run(&format!("{RUN} -f empty.txt Why?")).ends(0, "warning: the file of -f is empty");
    user.run("run two words").ends(2, "in quotes");
    user.run("run Why? -p How?").ends(2, "not both");
    user.pipe(b"\xff\xfeH\0i\0", "run Why?").ends(1, "save it as UTF-8");
}

#[test]
fn a_prompt_flag_leaves_standard_input_alone_and_says_so() {
    let user = User::with_model();
    let alone = user.run(&format!("{RUN} -p Why?"));
    assert!(!alone.stderr.contains("warning"), "{alone:?}");
    let piped = user.pipe("Piped", &format!("{RUN} -p Why?"));
    assert_eq!(answer(&piped.ends(0, "warning: standard input is a pipe or a file").json()), answer(&alone.json()));
}

#[test]
fn fifty_lines_get_the_answers_of_fifty_runs() {
    let user = User::with_model();
    let lines: Vec<String> = (0..50).map(|index| format!("Line {index}{}", "!".repeat(index * 7 % 40))).collect();
    // With this stop string the answers end at different times, so that later lines overtake earlier ones.
    let flags = format!("{RUN} -n 24 --stop e --stop 1 --stop Z --system Terse");
    let together = objects(user.pipe(lines.join("\r\n"), &format!("{flags} --each-line Why?")).ends(0, "50 lines"));
    assert_eq!(together.len(), lines.len());
    for (index, (line, summary)) in lines.iter().zip(&together).enumerate() {
        assert_eq!(answer(summary), answer(&user.pipe(line, &format!("{flags} Why?")).json()));
        assert_eq!((&summary["line"], &summary["prompt"]), (&json!(index + 1), &json!(line)));
    }
    assert!(["stop", "length"].iter().all(|reason| together.iter().any(|summary| summary["finish_reason"] == *reason)));

    user.write("lines.txt", lines.join("\n") + "\n");
    let text = user.run(&format!("{} --each-line --parallel 3 -f lines.txt -p Why?", flags.replace("--json", "")));
    assert_eq!(
        text.text(),
        String::from_iter(together.iter().map(|summary| format!("{}\n", summary["text"].as_str().unwrap())))
    );
}

#[test]
fn a_blank_line_or_one_that_fails_keeps_its_place() {
    let user = User::with_model();
    let done = user.pipe(format!("One\r \n{}\r\nFour\r", "x".repeat(99)), &format!("{RUN} -c 64 --each-line"));
    let answers = objects(done.ends(1, "error: line 3: ").ends(1, "1 of the 4 lines"));
    assert_eq!(answers[1]["skipped"], true);
    assert!(answers[2]["error"].as_str().unwrap().contains("context of 64"));
    assert_eq!(answer(&answers[3]), answer(&user.run(&format!("{RUN} Four")).json()));

    let done = user.pipe(b"One\n\xff\nThree\n", &format!("{RUN} --each-line"));
    assert_eq!(objects(done.ends(1, "line 2 of standard input")).len(), 1);
    user.write("endless", vec![b'x'; 9 << 20]);
    user.run("run --each-line -f endless").ends(1, "limit of 8 MiB");
}

#[test]
fn each_answer_comes_before_the_next_line_is_written() {
    let user = User::with_model();
    let mut child = user.command(&format!("{RUN} --each-line")).stdin(Stdio::piped()).spawn().unwrap();
    let (mut input, mut output) = (child.stdin.take().unwrap(), BufReader::new(child.stdout.take().unwrap()).lines());
    for line in ["One", "Two"] {
        writeln!(input, "{line}").unwrap();
        assert_eq!(serde_json::from_str::<Value>(&output.next().unwrap().unwrap()).unwrap()["prompt"], line);
    }
    drop(input);
    assert!(child.wait().unwrap().success());
}

#[test]
fn a_schema_comes_from_a_file_or_the_command_line_and_holds_each_line() {
    let (user, schema) = (User::with_model(), r#"{"enum": ["yes", "no"]}"#);
    user.write("schema.json", format!("\u{feff}{schema}\r\n"));
    for flag in ["schema.json".to_owned(), format!("'{schema}'")] {
        let done = user.pipe("One\nTwo\nThree\n", &format!("run --seed 1 --each-line --json-schema {flag}"));
        let answers: Vec<Value> = serde_json::Deserializer::from_str(done.text()).into_iter().flatten().collect();
        assert!(answers.len() == 3 && answers.iter().all(|answer| answer == "yes" || answer == "no"), "{done:?}");
    }
    let cut = user.pipe("One\n", "run -n 1 --each-line --json-schema schema.json");
    assert_eq!(cut.ends(1, "before its JSON did").stdout, "\n");
    let cut = user.run("run -n 1 --json --json-schema schema.json One");
    assert!(cut.ends(1, "before its JSON did").stdout.starts_with('{'));
}

#[test]
fn what_people_type_from_habit_means_what_they_expect() {
    let user = User::with_model();
    let expected = user.run("run --json --temp 0 -c 40 Hi").json();
    let by_habit = user.run("run --json --temperature 0 -n -1 --seed -1 --ctx-size 40 Hi").json();
    assert_eq!(answer(&by_habit), answer(&expected));
    let context = |flags: &str| user.run(&format!("inspect --json {flags}")).json()["memory"]["context"].clone();
    assert_eq!(context("chat.gguf -c 0"), context(""));
    user.run("run -n -2 Hi").ends(2, "a whole number, or -1");
}

#[test]
fn help_has_examples_and_only_the_flags_that_a_command_uses() {
    let user = User::new();
    for command in ["", "run", "chat", "pull", "list", "rm", "inspect", "tokenize", "bench", "dispatch-report"] {
        assert!(user.run(&format!("{command} -h")).text().contains(&format!("Examples:\n  widelane {command}")));
    }
    let has = |command: &str, flag: &str| user.run(&format!("{command} -h")).text().contains(flag);
    assert!(has("run", "--threads") && has("inspect", "--kv") && has("tokenize", "--model"));
    assert!(!has("inspect", "--threads") && !has("tokenize", "--kv") && !has("list", "--model"));
}
