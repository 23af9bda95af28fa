//! `chat`'s commands, from a pipe. tests/openai/test_terminal.py has what needs a terminal.

use serde_json::{Value, json};

use crate::user::{Done, User};

fn chat(user: &User, flags: &str, lines: &str) -> Done {
    user.pipe(lines, &format!("chat --widest -t 1 --temp 0 -n 6 {flags}"))
}

fn saved(user: &User, name: &str) -> Value {
    serde_json::from_slice(&std::fs::read(user.path(name)).unwrap()).unwrap()
}

/// The text of the messages in a saved chat that are not the model's.
fn said(user: &User, name: &str) -> Vec<String> {
    let messages = saved(user, name)["messages"].as_array().unwrap().clone();
    let own = messages.iter().filter(|message| message["role"] != "assistant");
    own.map(|message| message["content"].as_str().unwrap().to_owned()).collect()
}

#[test]
fn a_mistyped_command_is_not_sent_and_a_path_is() {
    let user = User::with_model();
    let done =
        chat(&user, "", "/hlep\n/clear all\n/save\n/?\n/etc/hosts?\n//help me\n/* c */\n/save a\n/bye\nUnread\n");
    done.ends(0, "/hlep is not a command").ends(0, "is `/clear`").ends(0, "is `/save FILE`").ends(0, "/load FILE  ");
    assert_eq!(said(&user, "a"), ["/etc/hosts?", "/help me", "/* c */"]);
}

#[test]
fn set_and_system_do_what_the_flags_do() {
    let user = User::with_model();
    let by_flags = chat(&user, "--temp 2 --seed 4 --top-k 9 -n 11 --system Terse", "Hi\n");
    let lines =
        "/set parameter temperature 2\n/set seed=4\n/set top_k 9\n/set max-tokens 11\n/system Terse\nHi\n/set\n";
    assert_eq!(chat(&user, "--system Wordy", lines).ends(0, "top-k           9").text(), by_flags.text());
    assert_ne!(chat(&user, "", "Hi\n").text(), by_flags.text());
    let restored =
        chat(&user, "--system Terse --repeat-penalty 9", "/system default\n/set repeat-penalty default\nHi\n");
    assert_eq!(restored.text(), chat(&user, "", "Hi\n").text());

    chat(&user, "", "/set temp warm\n").ends(1, "temp takes a number");
    chat(&user, "", "/set top-p 7\n").ends(1, "top");
    chat(&user, "", "/set colour blue\n").ends(1, "choose one of temp,");
}

#[test]
fn retry_answers_the_last_question_again_in_place_of_its_answer() {
    let user = User::with_model();
    chat(&user, "", "/retry\nOne\nTwo\n/set max-tokens 3\n/retry\n/save retried\n").ends(0, "no question");
    chat(&user, "", "One\n/set max-tokens 3\nTwo\n/save direct\n").text();
    assert_eq!(saved(&user, "retried"), saved(&user, "direct"));
}

#[test]
fn a_loaded_chat_goes_on_as_the_saved_one_would() {
    let user = User::with_model();
    chat(&user, "--system Terse", "One\n/save \"~/a b.json\"\nTwo\n/save whole\n").text();
    chat(&user, "--system Other", "Lost\n/load a b.json\nTwo\n/save a b.json\n").text();
    assert_eq!(saved(&user, "a b.json"), saved(&user, "whole"));
}

/// This is the record of version 1, which every later release must read.
#[test]
fn the_first_version_of_a_saved_chat_is_read_and_written() {
    let user = User::with_model();
    let messages = json!([
        {"role": "system", "content": "Terse"},
        {"role": "user", "content": "Two and two?"},
        {"role": "assistant", "content": "Four.", "reasoning_content": "Add them."},
    ]);
    let file = json!({"format": "widelane-chat", "version": 1, "messages": messages});
    user.write("old.json", format!("\u{feff}{file:#}").replace('\n', "\r\n"));
    chat(&user, "", "/load old.json\n/save new.json\n").ends(0, "1 turn");
    assert_eq!(saved(&user, "new.json"), file);
}

#[test]
fn another_file_is_neither_loaded_nor_overwritten() {
    let user = User::with_model();
    for (contents, cause) in [
        ("notes", "it is not JSON"),
        (r#"{"messages": []}"#, "not a saved chat"),
        (r#"{"format": "widelane-chat", "version": 2, "turns": []}"#, "its version is 2"),
        (r#"{"format": "widelane-chat", "version": 1, "messages": [{"role": "king"}]}"#, "damaged"),
    ] {
        user.write("file", contents);
        chat(&user, "", "/load file\n").ends(1, cause);
        chat(&user, "", "/save file\n").ends(1, "choose another name");
        assert_eq!(std::fs::read_to_string(user.path("file")).unwrap(), contents);
    }
    chat(&user, "", "/save absent/file\n").ends(1, "cannot save to absent/file");
}

#[test]
fn the_oldest_turns_are_dropped_only_by_leave_and_are_still_saved() {
    let (user, questions) = (User::with_model(), ["a", "b", "c"].map(|letter| letter.repeat(40)));
    let (flags, lines) = ("-c 150 -n 1 --system Terse", questions.join("\n") + "\n/save all\n");
    chat(&user, flags, &lines).ends(1, "--drop-oldest");
    let dropped = chat(&user, &format!("{flags} --drop-oldest -v"), &lines);
    dropped.ends(0, "no longer sees the oldest");
    assert_eq!(said(&user, "all"), [&["Terse".to_owned()], &questions[..]].concat());
    chat(&user, &format!("{flags} --drop-oldest"), &format!("Hi\n{}\n", "x".repeat(200))).ends(1, "do not fit");
}
