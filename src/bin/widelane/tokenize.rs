//! `widelane tokenize`

use widelane::gguf::Gguf;
use widelane::text::Tokenizer;

use crate::model_flags::{ModelFlags, using_only};
use crate::output::{Outcome, print_json};
use crate::prompt::{ChatFlags, PromptSource};

#[derive(clap::Args)]
#[command(mut_arg("chat_template_file", |arg| arg.requires("chat")))]
#[command(mut_arg("system", |arg| arg.requires("chat")), mut_arg("thinking", |arg| arg.requires("chat")))]
#[command(mut_args(using_only(&["model"])))]
#[command(after_help = "\
Examples:
  widelane tokenize -p Hello
  widelane tokenize --chat --system \"Be brief.\" -f question.txt")]
pub struct Args {
    #[command(flatten)]
    source: PromptSource,
    /// Go through the chat template, giving exactly what `run` would feed
    #[arg(long)]
    chat: bool,
    #[command(flatten)]
    conversation: ChatFlags,
    #[command(flatten)]
    model: ModelFlags,
}

pub fn main(args: Args) -> Outcome {
    let (text, template) = (args.source.read()?, args.conversation.template.read()?);
    let file = Gguf::open(&args.model.path()?)?;
    let tokenizer = Tokenizer::from_metadata(file.metadata())?;
    print_json(&match args.chat {
        true => args.conversation.encode(&template.or_models(file.metadata())?, &tokenizer, text)?,
        false => tokenizer.encode(&text)?,
    })
}
