//! `pull`, `list` and `rm`, short names, and ollama's models.

use serde_json::json;
use sha2::{Digest, Sha256};

use crate::hub::{checkpoint, repository, split, user_of};
use crate::mock::Mock;
use crate::user::{TEMPLATE, User, finish, model_with, plain_model};

const LIBRARY: &str = "ollama/manifests/registry.ollama.ai/library";

fn cache(user: &User, folder: &str) {
    user.write(&format!("cache/models-v1/{folder}/m.gguf"), plain_model());
}

/// Stores a model as ollama does, and returns the path of its blob. `others` are the kinds of its other layers.
fn pull_with_ollama(user: &User, manifest: &str, weights: &[u8], others: &[&str]) -> String {
    let (store, hash) = (manifest.split("/manifests/").next().unwrap(), Sha256::digest(weights));
    let layer = |kind: &&str| json!({"mediaType": format!("application/vnd.ollama.image.{kind}"), "digest": format!("sha256:{hash:x}")});
    user.write(
        manifest,
        json!({"schemaVersion": 2, "layers": Vec::from_iter(others.iter().chain(&["model"]).map(layer))}).to_string(),
    );
    let blob = format!("{store}/blobs/sha256-{hash:x}");
    user.write(&blob, weights);
    blob
}

#[track_caller]
fn assert_names(user: &User, name: &str, file: &str) {
    assert_eq!(user.run(&format!("inspect --json {name}")).json()["path"], user.path(file).to_str().unwrap());
}

#[test]
fn what_is_pulled_is_listed_by_a_name_that_runs_it_and_removes_it() {
    let (whole, in_parts) = (repository(&["m-Q4_K_M.gguf"]), Mock::start(split(|_| ())));
    let user = user_of(&whole).with("WIDELANE_MODEL", "owner/repo");
    assert_eq!(user.run("list").ends(0, "no model is cached").stdout, "");
    assert!(user.listed().is_empty());
    user.run("pull").ends(0, "owner/repo:Q4_K_M is ready");
    let user = user.with("HF_ENDPOINT", &in_parts.endpoint);
    checkpoint().iter().for_each(|(name, bytes)| user.write(&format!("my--tuned/{name}"), bytes));
    user.run("pull owner/repo:Q8_0 my--tuned:F16").text();

    let user = user.with("HF_HUB_OFFLINE", "1");
    std::fs::rename(user.path("my--tuned"), user.path("moved")).unwrap();
    let models = user.run("list --json").json();
    assert_eq!(models[1]["bytes"], plain_model().len());
    assert_eq!(models[2]["bytes"], in_parts.state().files.values().map(Vec::len).sum::<usize>());
    assert_eq!(user.run("ls").text().lines().count(), 4);
    assert_names(&user, "my--tuned", models[0]["path"].as_str().unwrap());
    for model in models.as_array().unwrap() {
        let name = model["name"].as_str().unwrap();
        assert_eq!(user.run(&format!("inspect --json -m {name}")).json()["path"], model["path"]);
        user.run(&format!("rm {name}")).ends(0, &format!("removed {name}"));
    }
    assert_eq!(user.path("cache/models-v1").read_dir().unwrap().count(), 0);
    assert!(user.path("moved/config.json").exists());
}

#[test]
fn a_short_name_stands_for_one_model_or_is_refused() {
    let user = User::new();
    for folder in ["a--tiny-1b-gguf/Q4_K_M", "a--tiny-1b-gguf/Q8_0", "a--tiny-3b/Q8_0", "b--other/.default"] {
        cache(&user, folder);
    }
    user.write("cache/models-v1/c--unfinished/.downloads/ab.partial", "GGUF");
    assert_eq!(user.listed(), ["a/tiny-1b-gguf:Q4_K_M", "a/tiny-1b-gguf:Q8_0", "a/tiny-3b:Q8_0", "b/other"]);
    for (name, folder) in [
        ("Tiny-1B-GGUF", "a--tiny-1b-gguf/Q4_K_M"),
        ("tiny-1b:q8_0", "a--tiny-1b-gguf/Q8_0"),
        ("tiny-3b", "a--tiny-3b/Q8_0"),
        ("other", "b--other/.default"),
    ] {
        assert_names(&user, name, &format!("cache/models-v1/{folder}/m.gguf"));
    }
    user.run("inspect tiny").ends(1, "could be a/tiny-1b-gguf:Q4_K_M or");
    user.run("inspect tin").ends(1, "widelane list");
    // A repository's name with no type is still its Q4_K_M.
    user.run("inspect a/tiny-3b").ends(1, "HF_HUB_OFFLINE");

    user.run("rm tiny-1b-gguf").ends(1, "could be");
    user.run("rm tiny-1b:Q8_0").ends(1, "did you mean a/tiny-1b-gguf:Q8_0?");
    user.run("rm '' .. ../cache").ends(1, "no cached model is called `..`");
    user.run("rm absent tiny-3b tiny-1b-gguf:q8_0").ends(1, "no cached model is called `absent`");
    assert_eq!(user.listed(), ["a/tiny-1b-gguf:Q4_K_M", "b/other"]);
}

#[test]
fn ollamas_models_run_from_where_they_lie_and_are_never_deleted() {
    let user = User::with_model();
    let latest = pull_with_ollama(&user, &format!("{LIBRARY}/tiny/latest"), &model_with(TEMPLATE), &["license"]);
    let other = pull_with_ollama(&user, &format!("{LIBRARY}/tiny/1b"), &plain_model(), &["system"]);
    pull_with_ollama(&user, "ollama/manifests/registry.ollama.ai/someone/tuned/latest", &plain_model(), &[]);
    pull_with_ollama(&user, "ollama/manifests/hf.co/Owner/Repo/Q8_0", &plain_model(), &[]);
    pull_with_ollama(&user, &format!("{LIBRARY}/adapted/latest"), &plain_model(), &["adapter"]);
    user.write(&format!("{LIBRARY}/remote/cloud"), r#"{"layers": null}"#);
    user.write(&format!("{LIBRARY}/damaged/latest"), "{");
    assert_eq!(user.listed(), ["hf.co/Owner/Repo:Q8_0", "tiny:1b", "tiny:latest", "someone/tuned:latest"]);

    assert_names(&user, "tiny", &latest);
    for name in ["tiny:1b", "someone/tuned", "hf.co/Owner/Repo:Q8_0", "owner/repo:Q8_0"] {
        assert_names(&user, name, &other);
    }
    user.run("quantize someone/tuned -o copy.gguf --type Q8_0").text();
    let answer = |words: &str| user.run(&format!("run --temp 0 -n 6 {words}")).text().to_owned();
    assert_eq!(answer("tiny Hello"), answer("Hello"));
    user.run("inspect tiny:1b").ends(0, "without its Modelfile's system message");
    user.run("inspect adapted").ends(1, "LoRA adapter");
    user.run("inspect remote:cloud").ends(1, "not one GGUF file");
    user.run("inspect damaged").ends(1, "cannot be read");
    user.run("rm tiny:latest").ends(1, "`ollama rm tiny:latest`");
    assert!(user.path(&latest).exists() && !user.path("cache/models-v1").exists());
}

#[test]
fn ollamas_usual_folder_is_searched() {
    let user = User::new();
    let blob =
        pull_with_ollama(&user, &format!(".{}/tiny/latest", LIBRARY.replacen('/', "/models/", 1)), &plain_model(), &[]);
    let found = finish(user.command("inspect --json tiny:latest").env_remove("OLLAMA_MODELS"), b"").json();
    assert_eq!(found["path"], user.path(&blob).to_str().unwrap());
}

#[test]
fn a_folder_is_converted_again_when_it_gains_settings_for_generation() {
    let user = User::new();
    let files = checkpoint().into_iter().filter(|(name, _)| name != "generation_config.json");
    files.for_each(|(name, bytes)| user.write(&format!("tuned/{name}"), bytes));
    let has_top_k = || user.run("inspect tuned:F16").text().contains("general.sampling.top_k");
    assert!(!has_top_k());
    user.write("tuned/generation_config.json", r#"{"do_sample": true, "top_k": 20}"#);
    assert!(has_top_k());
}
