//! Fetching from a mock hub that misbehaves.

use std::collections::BTreeMap;
use std::path::Path;

use widelane::gguf::TensorType;

use crate::common::{EVERY_TYPE, Parts, altered, fixture};
use crate::mock::Mock;
use crate::proxy::Proxy;
use crate::user::{Done, LLAMA, User, plain_model};

const HUGE: usize = 14_000_000_000;
const MOST_BEFORE_A_REFUSAL: usize = 64_000_000;

pub fn repository(names: &[&str]) -> Mock {
    Mock::start(names.iter().map(|name| (name.to_string(), plain_model())).collect())
}

pub fn user_of(mock: &Mock) -> User {
    User::new().with("HF_HUB_OFFLINE", "0").with("HF_ENDPOINT", &mock.endpoint)
}

/// The name of the file whose path `pull` has printed.
#[track_caller]
fn pulled(done: &Done) -> &str {
    Path::new(done.text().trim_end()).file_name().unwrap().to_str().unwrap()
}

fn bytes_of(model: &str, change: impl FnOnce(&mut Parts)) -> Vec<u8> {
    std::fs::read(altered(model, change)).unwrap()
}

fn add_unsupported_tensor(parts: &mut Parts) {
    let tensor = parts.tensor("output_norm.weight");
    (tensor.ty, tensor.bytes) = (TensorType::I32, vec![0; 4 * tensor.dims[0]]);
}

fn lengthen_header(parts: &mut Parts, bytes: usize) {
    parts.metadata.insert("general.description", "x".repeat(bytes));
}

/// A model in three files: the metadata, the matrices and the norms.
pub fn split(change: impl Fn(&mut Parts)) -> BTreeMap<String, Vec<u8>> {
    let file = |index: u32| {
        bytes_of(LLAMA, |parts| {
            change(parts);
            if index > 0 {
                parts.metadata = Default::default();
            }
            parts.tensors.retain(|tensor| index == 1 + u32::from(tensor.name.contains("norm")));
            parts.metadata.insert("split.no", index);
            parts.metadata.insert("split.count", 3_u32);
        })
    };
    (0..3).map(|index| (format!("Q8_0/m-Q8_0-0000{}-of-00003.gguf", index + 1), file(index))).collect()
}

pub fn checkpoint() -> BTreeMap<String, Vec<u8>> {
    let files = fixture("import/llama").read_dir().unwrap().flatten();
    files.map(|file| (file.file_name().into_string().unwrap(), std::fs::read(file.path()).unwrap())).collect()
}

#[track_caller]
fn assert_cache_is_empty(user: &User) {
    assert_eq!(user.path("cache/models-v1").read_dir().into_iter().flatten().count(), 0);
}

#[test]
fn a_name_may_be_written_as_the_hubs_pages_give_it() {
    let mock = repository(&["m-Q4_K_M.gguf", "m-Q8_0.gguf"]);
    let user = user_of(&mock);
    for (name, file) in [
        ("https://huggingface.co/owner/repo/blob/main/m-Q4_K_M.gguf", "m-Q4_K_M.gguf"),
        ("hf.co/owner/repo:Q4_K_M", "m-Q4_K_M.gguf"),
        ("hf.co/owner/repo:latest", "m-Q4_K_M.gguf"),
        ("huggingface.co/owner/repo:q8_0", "m-Q8_0.gguf"),
        ("https://huggingface.co/owner/repo/", "m-Q4_K_M.gguf"),
        ("hf.co/owner/repo:m-Q8_0.gguf", "m-Q8_0.gguf"),
        ("https://huggingface.co/owner/repo/resolve/main/m-Q8_0.gguf?download=true", "m-Q8_0.gguf"),
    ] {
        assert_eq!(pulled(&user.run(&format!("pull {name}"))), file);
    }
    assert_eq!(mock.downloads().iter().filter(|(_, from)| *from == 0).count(), 2);
    user.run("pull example.com/owner/repo").ends(1, "there is no file or folder");
}

#[test]
fn a_huge_file_with_one_unsupported_tensor_is_refused_from_its_header() {
    let name = "m-Q4_K_M.gguf";
    let bytes = bytes_of(LLAMA, |parts| {
        add_unsupported_tensor(parts);
        lengthen_header(parts, 5_000_000);
    });
    for ignore_ranges in [false, true] {
        let mock = Mock::start([(name.into(), bytes.clone())].into());
        mock.state().padded_to.insert(name.into(), HUGE);
        mock.state().ignore_ranges = ignore_ranges;
        let user = user_of(&mock);
        let done = user.run("run -m owner/repo -p Hi");
        done.ends(1, "error: owner/repo/m-Q4_K_M.gguf").ends(1, "I32");
        assert!(!done.stderr.contains("such as Q4_K_M") && !done.stderr.contains("downloading"), "{done:?}");
        assert!(mock.state().sent < MOST_BEFORE_A_REFUSAL);
        assert_cache_is_empty(&user);
    }
}

#[test]
fn every_part_of_a_split_model_is_checked_before_any_is_fetched() {
    let mock = Mock::start(split(add_unsupported_tensor));
    let names = Vec::from_iter(mock.state().files.keys().cloned());
    mock.state().padded_to.extend(names[1..].iter().map(|name| (name.clone(), HUGE / 2)));
    let user = user_of(&mock);
    user.run("pull owner/repo:Q8_0").ends(1, "I32");
    assert!(mock.state().sent < 1_000_000);
    assert_cache_is_empty(&user);

    let mut files = split(|_| ());
    let last = files.pop_last().unwrap();
    let mock = Mock::start(files);
    let user = user_of(&mock);
    user.run("pull owner/repo").ends(1, "only 2 of the 3 files");
    mock.state().files.extend([last]);
    assert_eq!(pulled(&user.run("pull owner/repo")), "m-Q8_0-00001-of-00003.gguf");
    assert!(user.run("inspect owner/repo").text().starts_with("verdict: runs"));
}

#[test]
fn a_refusal_keeps_the_other_types_and_an_unknown_architecture_can_still_be_requantised() {
    let mock = repository(&["m-Q4_K_M.gguf"]);
    let unknown = bytes_of(LLAMA, |parts| {
        parts.metadata.insert("general.architecture", "novel");
        lengthen_header(parts, 2_000_000);
    });
    mock.state().files.insert("m-F32.gguf".into(), unknown);
    let user = user_of(&mock);
    user.run("pull owner/repo").text();
    user.run("pull owner/repo:F32").ends(1, "`novel`");
    assert_eq!(user.listed(), ["owner/repo:Q4_K_M"]);
    user.run("quantize owner/repo --type F16 -o out.gguf").text();
}

/// The loader is shown zeros for the weights, and must not take them for damage.
#[test]
fn every_architecture_passes_the_check_and_no_byte_is_fetched_twice() {
    const END_OF_SECOND_REQUEST: usize = 1 << 20;
    let oracles = fixture("oracle").read_dir().unwrap().flatten().map(|file| file.file_name().into_string().unwrap());
    let oracles = oracles.filter(|name| name.ends_with(".gguf")).map(|name| format!("oracle/{name}"));
    for model in oracles.chain([EVERY_TYPE.into()]) {
        // The header is made to end where the second request does.
        let mut weights = 0;
        let unpadded = bytes_of(&model, |parts| {
            lengthen_header(parts, 0);
            weights = parts.tensors.iter().map(|tensor| tensor.bytes.len()).sum();
        });
        let bytes =
            bytes_of(&model, |parts| lengthen_header(parts, END_OF_SECOND_REQUEST - (unpadded.len() - weights)));
        let mock = Mock::start([("m.gguf".into(), bytes.clone())].into());
        let user = user_of(&mock);
        assert_eq!(std::fs::read(user.run("pull owner/repo").text().trim_end()).unwrap(), bytes, "{model}");
        assert_eq!(mock.downloads()[2].1, END_OF_SECOND_REQUEST, "{model}");
        assert_eq!(mock.state().sent, bytes.len(), "{model}");
    }
}

#[test]
fn an_expired_token_is_dropped_for_a_public_repository_and_named_for_a_private_one() {
    let mock = repository(&["m.gguf"]);
    let user = user_of(&mock);
    user.write(".cache/huggingface/token", "expired\n");
    mock.state().token = Some("valid".into());
    user.run("pull owner/repo").ends(1, "your token may have expired");
    mock.state().token = None;
    assert_eq!(user.run("pull owner/repo").ends(0, "refuses your token").stderr.matches("warning").count(), 1);
}

#[test]
fn a_proxy_is_used_whichever_variables_name_it() {
    let mock = repository(&["m.gguf"]);
    let (http, socks) = (Proxy::start(&mock.endpoint), Proxy::start(&mock.endpoint));
    let with_socks = || user_of(&mock).with("all_proxy", &format!("socks5://{}", socks.address));
    let proxies_used = |user: User| {
        user.run("pull owner/repo").text();
        [http.was_used(), socks.was_used()]
    };
    assert_eq!(proxies_used(with_socks().with("https_proxy", &format!("http://{}", http.address))), [true, false]);
    assert_eq!(proxies_used(with_socks().with("HTTP_PROXY", &http.address)), [true, false]);
    assert_eq!(proxies_used(with_socks()), [false, true]);
    assert_eq!(proxies_used(with_socks().with("no_proxy", "example.com, 127.0.0.1")), [false, false]);

    mock.state().requests.clear();
    user_of(&mock).with("https_proxy", "ftp://127.0.0.1").run("pull owner/repo").ends(1, "https_proxy is not");
    assert_eq!(mock.state().requests, []);
}

#[test]
fn a_busy_hub_is_waited_for_within_a_limit() {
    let mock = repository(&["m.gguf"]);
    mock.state().refusals =
        vec![(429, "retry-after: 1"), (503, ""), (429, "retry-after: Wed, 21 Oct 2015 07:28:00 GMT")];
    user_of(&mock).run("pull owner/repo").ends(0, "busy (429); trying again in 1 s").ends(0, "again in 0 s");
    mock.state().refusals = vec![(429, r#"ratelimit: "api";r=0;t=3600"#)];
    user_of(&mock).run("pull owner/repo").ends(1, "run again in 3600 s");
    mock.state().refusals = vec![(429, "retry-after: 0"); 10];
    user_of(&mock).run("pull owner/repo").ends(1, "HF_TOKEN for a higher limit");
    assert_eq!(mock.state().refusals.len(), 6);
}

#[test]
fn with_no_default_type_the_nearest_is_taken_and_never_a_draft() {
    let helpers = ["dflash-m-Q4_K_M", "m-EAGLE3-Q4_K_M", "dspark-m-Q4_K_M", "MTP/m-Q4_K_M", "m-draft-Q4_K_M"];
    let names = ["m-Q2_K", "m-MTP-IQ4_XS", "m-Q8_0"].iter().chain(&helpers).map(|stem| format!("{stem}.gguf"));
    let mock = Mock::start(names.map(|name| (name, plain_model())).collect());
    let user = user_of(&mock);
    user.run("pull owner/repo:Q4_K_M").ends(1, "one of m-MTP-IQ4_XS, m-Q2_K, m-Q8_0\n");
    let done = user.run("pull owner/repo");
    assert_eq!(pulled(done.ends(0, "no Q4_K_M file, so the nearest is used: m-MTP-IQ4_XS")), "m-MTP-IQ4_XS.gguf");
    mock.state().requests.clear();
    assert_eq!(user.run("pull owner/repo owner/repo:iq4_xs").text(), done.text().repeat(2));
    assert_eq!(mock.state().requests, []);

    user_of(&repository(&["dflash-m-Q4_K_M.gguf"])).run("pull owner/repo").ends(1, "neither a GGUF model");
}

#[test]
fn a_small_file_that_is_altered_in_transit_is_caught() {
    let mock = Mock::start(checkpoint());
    mock.state().files.retain(|name, _| name == "config.json" || name.ends_with(".safetensors"));
    mock.state().corrupt = true;
    let user = user_of(&mock);
    user.run("pull owner/repo").ends(1, "config.json arrived with the wrong size or checksum");
    assert_cache_is_empty(&user);
    // `git hash-object` gives this, so the mock does not just share a mistake with the program.
    assert_eq!(crate::mock::id("config.json", b"{}\n"), "0967ef424bce6791893e9a57bb952f80fd536e93");
}

#[test]
fn a_size_may_be_written_as_a_whole_float() {
    let converted = |sizes: &[&str]| {
        let mut files = checkpoint();
        let mut config: serde_json::Value = serde_json::from_slice(&files["config.json"]).unwrap();
        for size in sizes {
            let value = config.pointer_mut(size).unwrap();
            *value = value.as_f64().into();
        }
        files.insert("config.json".into(), config.to_string().into());
        let mock = Mock::start(files);
        let user = user_of(&mock);
        std::fs::read(user.run("pull owner/repo:F16").text().trim_end()).unwrap()
    };
    assert_eq!(converted(&["/hidden_size", "/num_hidden_layers", "/vocab_size", "/eos_token_id"]), converted(&[]));
}
