//! `widelane quantize`

use std::path::PathBuf;

use widelane::import::{self, FileType};

use crate::output::Outcome;

#[derive(clap::Args)]
#[command(after_help = "\
Examples:
  widelane quantize HuggingFaceTB/SmolLM2-1.7B-Instruct -o smol.gguf --type Q8_0")]
pub struct Args {
    /// A GGUF file, a safetensors folder, or owner/repo on the Hugging Face hub
    source: String,
    /// The GGUF file to write
    #[arg(short, long, value_name = "OUT.gguf")]
    output: PathBuf,
    /// Q4_K_M, Q4_K_S, Q5_K_M, Q5_K_S, Q6_K, Q8_0, Q4_0, F16, BF16 or F32
    #[arg(long = "type", value_name = "TYPE", default_value = "Q4_K_M")]
    file_type: FileType,
}

pub fn main(args: Args) -> Outcome {
    Ok(import::quantize(&args.source, &args.output, args.file_type)?)
}
