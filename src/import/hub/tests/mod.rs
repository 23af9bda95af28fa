mod mock;

use std::collections::BTreeMap;

use tempfile::{TempDir, tempdir};

use self::mock::{Mock, REPO, id};
use super::*;
use crate::gguf::{Metadata, TensorInfo, TensorType, Writer};

/// A file with one tensor called `name`, which may be part `index` of two.
fn gguf(name: &str, index: Option<u32>) -> Vec<u8> {
    let folder = tempdir().unwrap();
    let path = folder.path().join("file");
    let keys = index.into_iter().flat_map(|index| [("split.no", index.into()), ("split.count", 2u32.into())]);
    let tensors = [TensorInfo::new(name, &[256], TensorType::F32)];
    let mut writer = Writer::create(&path, &Metadata::from_iter(keys), &tensors).unwrap();
    writer.write(&[7; 1024]).unwrap();
    writer.finish().unwrap();
    fs::read(path).unwrap()
}

fn gguf_repo(names: &[&str]) -> Mock {
    Mock::start(names.iter().map(|name| (name.to_string(), gguf(name, None))).collect())
}

fn checkpoint_folder() -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/fixtures/import/llama")
}

fn checkpoint_files() -> BTreeMap<String, Vec<u8>> {
    let files = Checkpoint::in_folder(&checkpoint_folder()).unwrap().files;
    files.into_iter().map(|(name, path)| (name, fs::read(path).unwrap())).collect()
}

fn hub_with_token(mock: &Mock, home: &TempDir, token: Option<&str>) -> Hub {
    Hub {
        client: Client::new(&mock.endpoint, token.map(str::to_owned)),
        cache: Cache { root: home.path().join("own") },
        shared: Some(SharedCache { root: home.path().join("shared") }),
        offline: false,
    }
}

fn hub(mock: &Mock, home: &TempDir) -> Hub {
    hub_with_token(mock, home, None)
}

fn tensor_names(path: Result<PathBuf>) -> Vec<String> {
    Gguf::open(&path.unwrap()).unwrap().tensors().iter().map(|tensor| tensor.name().to_owned()).collect()
}

#[track_caller]
fn assert_fails(result: Result<PathBuf>, words: &str) {
    let message = result.unwrap_err().to_string();
    assert!(message.contains(words), "{message}");
}

#[test]
fn a_tag_picks_its_file_and_a_cached_model_needs_no_request() {
    let names = ["my m-UD-Q4_K_M.gguf", "my m.q4_k_m.gguf", "m-BF16.gguf", "model-F16.gguf", "mmproj-F16.gguf"];
    let (mock, home) = (gguf_repo(&names), tempdir().unwrap());
    let hub = hub(&mock, &home);
    assert_eq!(tensor_names(hub.resolve(REPO, None)), ["my m.q4_k_m.gguf"]);
    assert_eq!(tensor_names(hub.resolve(REPO, Some("F16"))), ["model-F16.gguf"]);
    assert_eq!(tensor_names(hub.resolve(REPO, Some("UD-Q4_K_M"))), ["my m-UD-Q4_K_M.gguf"]);
    assert_fails(hub.resolve(REPO, Some("Q4_K")), "one of m-BF16, model-F16");

    mock.state().requests.clear();
    assert_eq!(tensor_names(hub.resolve(REPO, Some("Q4_K_M"))), ["my m.q4_k_m.gguf"]);
    assert_eq!(mock.state().requests, []);
}

#[test]
fn a_split_model_is_fetched_whole() {
    let part =
        |index: u32| (format!("Q8_0/m-Q8_0-0000{}-of-00002.gguf", index + 1), gguf(&format!("t{index}"), Some(index)));
    let (mock, home) = (Mock::start([part(0)].into()), tempdir().unwrap());
    assert_fails(hub(&mock, &home).resolve(REPO, None), "only 1 of the 2 files");
    mock.state().files.extend([part(1)]);
    assert_eq!(tensor_names(hub(&mock, &home).resolve(REPO, None)), ["t0", "t1"]);
}

#[test]
fn an_interrupted_download_is_resumed_or_started_again() {
    for ignore_ranges in [false, true] {
        let (mock, home) = (gguf_repo(&["m.gguf"]), tempdir().unwrap());
        mock.state().cut_at = Some(500);
        assert_fails(hub(&mock, &home).resolve(REPO, None), "stopped at 500");
        mock.state().cut_at = None;
        mock.state().ignore_ranges = ignore_ranges;
        let path = hub(&mock, &home).resolve(REPO, None).unwrap();
        assert_eq!(fs::read(path).unwrap(), gguf("m.gguf", None));
        assert_eq!(mock.downloads().last().unwrap().1, 500);
    }
}

#[test]
fn wrong_bytes_are_never_kept() {
    let (mock, home) = (gguf_repo(&["m.gguf"]), tempdir().unwrap());
    mock.state().corrupt = true;
    assert_fails(hub(&mock, &home).resolve(REPO, None), "checksum");
    mock.state().corrupt = false;
    let path = hub(&mock, &home).resolve(REPO, None).unwrap();
    fs::write(&path, &gguf("m.gguf", None)[..600]).unwrap();
    assert_eq!(fs::read(hub(&mock, &home).resolve(REPO, None).unwrap()).unwrap(), gguf("m.gguf", None));
}

#[test]
fn a_token_opens_a_private_repository_and_a_wrong_name_leaves_nothing() {
    let (mock, home) = (gguf_repo(&["m.gguf"]), tempdir().unwrap());
    assert_fails(hub(&mock, &home).resolve("models/typo", None), "no file or folder `models/typo`");
    mock.state().token = Some("secret".into());
    assert_fails(hub(&mock, &home).resolve(REPO, None), "HF_TOKEN");
    assert_eq!(home.path().read_dir().unwrap().count(), 0);
    assert_eq!(tensor_names(hub_with_token(&mock, &home, Some("secret\n")).resolve(REPO, None)), ["m.gguf"]);
}

#[test]
fn rivals_for_one_cache_download_and_convert_once() {
    let (mock, home) = (Mock::start(checkpoint_files()), tempdir().unwrap());
    let resolve = || hub(&mock, &home).resolve(REPO, Some("F16")).unwrap();
    let paths = std::thread::scope(|scope| [(); 3].map(|()| scope.spawn(resolve)).map(|rival| rival.join().unwrap()));
    assert!(paths.iter().all(|path| *path == paths[0]));
    assert_eq!(mock.downloads().len(), checkpoint_files().len());
    assert_eq!(Gguf::open(&paths[0]).unwrap().tensor("output.weight").unwrap().ty(), TensorType::F16);
    assert!(!hub(&mock, &home).entry(REPO).downloads().exists());
}

#[test]
fn an_unsupported_model_is_refused_before_its_weights_are_fetched() {
    let (mock, home) = (Mock::start(checkpoint_files()), tempdir().unwrap());
    mock.state().files.insert(CONFIG.into(), br#"{"model_type": "mamba"}"#.into());
    assert_fails(hub(&mock, &home).resolve(REPO, None), "model type mamba");
    assert!(mock.downloads().iter().all(|(name, _)| !holds_weights(name)));
    assert_eq!(home.path().join("own/models-v1").read_dir().unwrap().count(), 0);
}

#[test]
fn the_hugging_face_cache_is_reused_online_and_offline() {
    let (mock, home) = (Mock::start(checkpoint_files()), tempdir().unwrap());
    let folder = home.path().join("shared/models--OWNER--Repo");
    ["blobs", "refs", "snapshots/abc"].iter().for_each(|name| fs::create_dir_all(folder.join(name)).unwrap());
    fs::write(folder.join("refs/main"), "abc").unwrap();
    for (name, bytes) in checkpoint_files() {
        fs::write(folder.join("blobs").join(id(&name, &bytes)), &bytes).unwrap();
        fs::write(folder.join("snapshots/abc").join(name), &bytes).unwrap();
    }
    let online = tensor_names(hub(&mock, &home).resolve(REPO, Some("F16")));
    assert_eq!(mock.downloads(), []);
    mock.state().requests.clear();
    assert_eq!(tensor_names(Hub { offline: true, ..hub(&mock, &home) }.resolve(REPO, Some("F32"))), online);
    assert_eq!(mock.state().requests, []);
}

#[test]
fn a_folder_is_converted_again_only_when_it_changes() {
    let (folder, home) = (tempdir().unwrap(), tempdir().unwrap());
    checkpoint_files().iter().for_each(|(name, bytes)| fs::write(folder.path().join(name), bytes).unwrap());
    let convert = || Cache { root: home.path().into() }.convert_folder(folder.path(), FileType::F16).unwrap();
    let first = convert();
    let left_by_a_crash = first.with_extension("gguf.partial-x");
    fs::write(&left_by_a_crash, "GGUF").unwrap();
    assert_eq!(convert(), first);
    assert!(left_by_a_crash.exists());

    fs::write(folder.path().join("chat_template.jinja"), "new").unwrap();
    let second = Gguf::open(&convert()).unwrap();
    assert_eq!(second.metadata().required::<&str>("tokenizer.chat_template").unwrap(), "new");
    assert!(!first.exists() && !left_by_a_crash.exists());
}

#[test]
fn whoever_waits_for_an_entry_that_is_deleted_locks_a_new_one() {
    let home = tempdir().unwrap();
    let entry = Cache { root: home.path().into() }.entry("owner--repo");
    let (first, lock_path) = (entry.lock().unwrap(), home.path().join("models-v1/owner--repo/.lock"));
    let waiting = fs::File::open(&lock_path).unwrap();
    entry.remove_if_no_model(first).unwrap();
    assert!(!lock_path.exists() && waiting.metadata().unwrap().len() > 0);
    assert_eq!(entry.lock().unwrap().metadata().unwrap().len(), 0);
}
