//! `widelane logits`

use std::io::Write;
use std::path::{Path, PathBuf};

use sha2::{Digest, Sha256};
use widelane::{Error, Logits, Session};

use crate::model_flags::ModelFlags;
use crate::output::{Failure, Outcome, print};

#[derive(clap::Args)]
#[command(after_help = "\
Examples:
  widelane logits -m model.gguf --ids ids.json -o logits.npy
  widelane logits -m model.gguf --ids ids.json --isa scalar --batch 1")]
pub struct Args {
    /// A JSON array of token ids
    #[arg(long, value_name = "FILE.json")]
    ids: PathBuf,
    /// Where to write the f32 logits, a row for each id. The hash is of these values, without the file's header
    #[arg(short, long, value_name = "FILE.npy")]
    output: Option<PathBuf>,
    #[command(flatten)]
    model: ModelFlags,
}

pub fn main(args: Args) -> Outcome {
    let text = crate::prompt::read_file(&args.ids)?;
    let ids: Vec<u32> =
        serde_json::from_str(&text).map_err(Failure::with_file("read an array of ids from", &args.ids))?;
    if ids.is_empty() {
        return Err(Failure::Error(format!("{} holds no ids", args.ids.display())));
    }
    let model = args.model.load()?;
    if ids.len() > model.context() {
        return Err(Error::ContextFull { needed: ids.len(), context: model.context() }.into());
    }
    let mut file = args.output.as_deref().map(|path| Npy::create(path, ids.len(), model.vocabulary())).transpose()?;
    let (mut session, mut hash) = (Session::new(&model), Sha256::new());
    for batch in ids.chunks(model.options().batch) {
        let bytes = bytemuck::cast_slice(session.feed(batch, Logits::All)?);
        hash.update(bytes);
        file.iter_mut().try_for_each(|file| file.write(bytes))?;
    }
    file.map_or(Ok(()), Npy::finish)?;
    print(&format!("{:x}\n", hash.finalize()))
}

/// A NumPy file that appears whole or not at all.
struct Npy<'a> {
    path: &'a Path,
    file: std::fs::File,
    /// `None` where the path is a device or a pipe, which is written to rather than replaced.
    partial: Option<tempfile::TempPath>,
}

impl<'a> Npy<'a> {
    fn create(path: &'a Path, rows: usize, columns: usize) -> Outcome<Self> {
        let opened = if path.exists() && !path.is_file() {
            std::fs::File::create(path).map(|file| (file, None))
        } else {
            let made =
                tempfile::Builder::new().make_in(path.parent().unwrap_or(path), |at| std::fs::File::create_new(at));
            made.map(tempfile::NamedTempFile::into_parts).map(|(file, partial)| (file, Some(partial)))
        };
        let (file, partial) = opened.map_err(Failure::with_file("write", path))?;
        let mut npy = Self { path, file, partial };
        // Version 1.0, with a header of 118 bytes, so that the data starts at 128.
        npy.write(b"\x93NUMPY\x01\x00\x76\x00")?;
        let header = format!("{{'descr': '<f4', 'fortran_order': False, 'shape': ({rows}, {columns}), }}");
        npy.write(format!("{header:117}\n").as_bytes())?;
        Ok(npy)
    }

    fn write(&mut self, bytes: &[u8]) -> Outcome {
        self.file.write_all(bytes).map_err(Failure::with_file("write", self.path))
    }

    fn finish(self) -> Outcome {
        drop(self.file);
        self.partial
            .map_or(Ok(()), |partial| partial.persist(self.path).map_err(Failure::with_file("write", self.path)))
    }
}
