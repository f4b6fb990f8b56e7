//! `kvlodge inspect`.

use std::io::Write;

use anyhow::Result;
use indicatif::BinaryBytes;
use kvlodge_crds::settings::Location;
use kvlodge_model::{Config, KvDtype};

use crate::model_files::ModelFiles;

const EXAMPLES: &str = "\
Examples:
  kvlodge inspect ibm-granite/granite-4.0-350m
  kvlodge inspect ./my-model

It exits with 1 if the model cannot be served, and says why.";

#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Args {
    /// A Hugging Face repository or a folder
    #[arg(value_name = "REPO_OR_FOLDER")]
    model: String,
}

#[tokio::main(flavor = "current_thread")]
pub async fn run(args: Args) -> Result<()> {
    let files = ModelFiles::open(&Location::named(&args.model), None).await?;
    let config = files.config();
    let tool_syntax = files.tool_syntax();
    let is_supported = config.is_ok() && tool_syntax.is_ok();

    let mut rows = vec![
        ("model", args.model),
        ("supported", if is_supported { "yes" } else { "no" }.to_owned()),
        ("weights", BinaryBytes(files.weight_bytes()).to_string()),
    ];
    if let Ok(config) = &config {
        rows.extend(quantization(config));
        rows.extend(describe(config));
        if config.has_unloaded_tower() {
            rows.push(("towers", "not implemented, so it is served as text only".to_owned()));
        }
    }
    if let Ok(syntax) = &tool_syntax {
        rows.push(("tool syntax", syntax.to_string()));
    }
    for (name, value) in rows {
        writeln!(std::io::stdout(), "{name:<14}{value}")?;
    }
    config?;
    tool_syntax?;
    Ok(())
}

fn quantization(config: &Config) -> Option<(&'static str, String)> {
    let widened = BinaryBytes(config.parameters().saturating_mul(2));
    Some(("quantized", format!("{}; a GPU or the portable kernels widen it to {widened}", config.scheme()?)))
}

fn describe(config: &Config) -> [(&'static str, String); 5] {
    let [token_bytes, int8_bytes] = KvDtype::ALL.map(|dtype| config.kv_bytes_per_token(dtype) as u64);
    let context = config.max_context() as u64;
    let context_bytes = BinaryBytes(context.saturating_mul(token_bytes));
    [
        ("architecture", config.model_type().to_owned()),
        ("parameters", format!("{:.2} billion", config.parameters() as f64 / 1e9)),
        ("KV per token", format!("{} ({token_bytes} bytes)", BinaryBytes(token_bytes))),
        ("KV in int8", format!("{} ({int8_bytes} bytes)", BinaryBytes(int8_bytes))),
        ("context", format!("{context} tokens, which take {context_bytes} of KV")),
    ]
}
