//! Any bytes as a GGUF file, and then as a vocabulary and a chat template.

use widelane::gguf::{Gguf, Metadata};
use widelane::text::{ChatOptions, ChatTemplate, Message, Tokenizer};

pub fn check(input: &[u8]) -> bool {
    let path = tempfile::NamedTempFile::new().unwrap().into_temp_path();
    std::fs::write(&path, input).unwrap();
    let Ok(file) = Gguf::open(&path) else { return false };
    for tensor in file.tensors() {
        let bytes = tensor.bytes();
        assert_eq!(bytes.len(), tensor.ty().bytes_for(tensor.dims().iter().product()));
        let mut last = [0];
        tensor.read_at(bytes.len() - 1, &mut last).unwrap();
        assert_eq!(bytes.last(), Some(&last[0]));
    }
    check_text(file.metadata());
    true
}

pub(crate) fn check_text(metadata: &Metadata) {
    const TEXT: &str = "Hi <s> 123  \r\n\u{1f999}";
    let Ok(tokenizer) = Tokenizer::from_metadata(metadata) else { return };
    let mut ids = tokenizer.encode_markup(TEXT).unwrap();
    if let Ok(template) = ChatTemplate::from_metadata(metadata) {
        ids.extend(template.encode(&tokenizer, &[Message::user(TEXT)], &ChatOptions::default()).unwrap_or_default());
    }
    assert!(ids.iter().all(|&id| (id as usize) < tokenizer.len()));
}
