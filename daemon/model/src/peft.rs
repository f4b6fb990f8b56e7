//! LoRA adapters as PEFT saves them.

use std::collections::BTreeSet;
use std::path::Path;

use kvlodge_backend::{Digest, Token};
use kvlodge_checkpoint::{Checkpoint, ConfigJson, Error, Result, Safetensors};
use regex::Regex;
use serde_json::{Map, Value, json};

use crate::decoder::{Decoder, LinearId, Module};
use crate::families::is_in_unloaded_tower;
use crate::lora::{LARGEST_RANK, Target, Update};

/// The files of an adapter's folder that are read.
pub const ADAPTER_FILES: [&str; 2] = ["adapter_config.json", "adapter_model.safetensors"];

const READ_OPTIONS: [&str; 10] = [
    "alora_invocation_tokens",
    "alpha_pattern",
    "bias",
    "init_lora_weights",
    "lora_alpha",
    "peft_type",
    "r",
    "rank_pattern",
    "task_type",
    "use_rslora",
];

/// Options that describe the training, or which modules have tensors. The file itself shows the latter.
const INERT_OPTIONS: [&str; 16] = [
    "auto_mapping",
    "base_model_name_or_path",
    "corda_config",
    "eva_config",
    "exclude_modules",
    "inference_mode",
    "layers_pattern",
    "layers_to_transform",
    "loftq_config",
    "lora_dropout",
    "megatron_core",
    "peft_version",
    "qalora_group_size",
    "revision",
    "runtime_config",
    "target_modules",
];

/// An adapter that has been checked against a model, without reading its values.
pub(crate) struct Peft<'a> {
    decoder: &'a Decoder,
    files: Safetensors,
    pub targets: Vec<Target>,
    pub invocation: Option<Vec<Token>>,
}

impl<'a> Peft<'a> {
    pub fn open(folder: &Path, decoder: &'a Decoder) -> Result<Self> {
        let [config, weights] = ADAPTER_FILES.map(|name| folder.join(name));
        let settings = ConfigJson::read(&config)?;
        refuse_unsupported(&settings)?;
        let ranks = PerModule::parse(&settings, "r", "rank_pattern")?;
        let alphas = PerModule::parse(&settings, "lora_alpha", "alpha_pattern")?;
        let stabilized = settings.flag("use_rslora")?;
        let invocation = invocation(&settings, decoder.vocabulary)?;

        let files = Safetensors::single(&weights)?;
        let mut unused: BTreeSet<&str> = files.names().filter(|name| !is_in_unloaded_tower(name)).collect();
        let mut targets = Vec::new();
        for (index, linear) in decoder.linears.iter().enumerate() {
            for (module, Module { name, .. }) in linear.modules.iter().enumerate() {
                let name = &stored_module(decoder, &files, name);
                let (rank, alpha) = (ranks.of(name), alphas.of(name));
                let scale = (alpha / if stabilized { rank.sqrt() } else { rank }) as f32;
                let target = Target { linear: LinearId(index), module, rank: rank as usize, scale };
                let tensors = tensors(decoder, &files, target);
                if !tensors.iter().any(|(tensor, _)| files.has_optional(tensor)) {
                    continue;
                }
                if rank < 1.0 || rank.fract() != 0.0 || !scale.is_finite() {
                    return Err(settings.error("r", &format!("and `lora_alpha` are {rank} and {alpha} for {name}")));
                }
                if target.rank > LARGEST_RANK {
                    let problem = format!("is {rank} for {name}, and at most {LARGEST_RANK} is supported");
                    return Err(settings.error("r", &problem));
                }
                for (tensor, shape) in tensors {
                    files.tensor(&tensor, &shape)?;
                    unused.remove(tensor.as_str());
                }
                targets.push(target);
            }
        }
        if let Some(name) = unused.first() {
            let problem = format!("the tensor {name} is not supported: it is no LoRA matrix of a decoder's projection");
            return Err(Error::new(&weights, problem));
        }
        if targets.is_empty() {
            return Err(Error::new(&weights, "the file holds no tensors for the decoder"));
        }
        Ok(Self { decoder, files, targets, invocation })
    }

    /// The digest covers the very values that are returned, even if the files change meanwhile.
    pub fn read(&self) -> Result<(Vec<Update>, Digest)> {
        let mut hasher = blake3::Hasher::new_derive_key("kvlodge adapter content 1");
        hasher.update(format!("{:?}\n", self.invocation).as_bytes());
        let mut updates = Vec::new();
        for &target in &self.targets {
            let [down, up] = tensors(self.decoder, &self.files, target)
                .map(|(name, shape)| self.files.tensor(&name, &shape)?.floats());
            let (down, mut up) = (down?, up?);
            up.iter_mut().for_each(|value| *value *= target.scale);
            hasher.update(format!("{} {}\n", target.module(self.decoder).name, target.rank).as_bytes());
            hasher.update(bytemuck::cast_slice(&down)).update(bytemuck::cast_slice(&up));
            updates.push(Update { target, down, up });
        }
        Ok((updates, hasher.finalize().into()))
    }
}

fn tensor_name(module: &str, half: &str) -> String {
    format!("base_model.model.{module}.lora_{half}.weight")
}

/// A module's name in the release of transformers that the adapter was trained with.
fn stored_module(decoder: &Decoder, files: &Safetensors, module: &str) -> String {
    decoder.stored_name(module, |module| files.has_optional(&tensor_name(module, "A")))
}

/// The names and shapes of a target's two matrices.
fn tensors(decoder: &Decoder, files: &Safetensors, target: Target) -> [(String, [usize; 2]); 2] {
    let module = stored_module(decoder, files, &target.module(decoder).name);
    let name = |half| tensor_name(&module, half);
    let [down, up] = target.shapes(decoder);
    [(name("A"), down), (name("B"), up)]
}

fn refuse_unsupported(settings: &ConfigJson) -> Result<()> {
    settings.require::<String>("peft_type")?;
    settings.allow_only("peft_type", &[json!("LORA")])?;
    settings.allow_only("task_type", &[json!("CAUSAL_LM")])?;
    settings.allow_only("bias", &[json!("none")])?;
    // The other initialisations, such as PiSSA's, also change the base weights.
    let keep_the_base = [json!(true), json!(false), json!("gaussian"), json!("eva"), json!("orthogonal")];
    settings.allow_only("init_lora_weights", &keep_the_base)?;
    // PEFT keeps gaining options, so one that is not known here must be switched off.
    let known = |key: &&String| READ_OPTIONS.contains(&key.as_str()) || INERT_OPTIONS.contains(&key.as_str());
    let mut others = settings.values.keys().filter(|key| !known(key));
    others.try_for_each(|key| settings.allow_only(key, &[json!(false), json!([]), json!({})]))
}

fn invocation(settings: &ConfigJson, vocabulary: usize) -> Result<Option<Vec<Token>>> {
    const KEY: &str = "alora_invocation_tokens";
    let tokens = settings.get::<Vec<Token>>(KEY)?.filter(|tokens| !tokens.is_empty());
    match tokens.iter().flatten().find(|&&token| token as usize >= vocabulary) {
        Some(token) => Err(settings.error(KEY, &format!("has {token}, which is outside the vocabulary"))),
        None => Ok(tokens),
    }
}

/// A number with exceptions for the modules whose names end in a pattern. The first pattern that matches wins.
struct PerModule {
    usual: f64,
    exceptions: Vec<(Regex, f64)>,
}

impl PerModule {
    fn parse(settings: &ConfigJson, key: &str, patterns: &str) -> Result<Self> {
        let exception = |(pattern, value): (String, Value)| {
            let invalid = |why: &str| settings.error(patterns, &format!("has {pattern:?}, {why}"));
            let regex = Regex::new(&format!(r"^(.*\.)?({pattern})$"));
            let regex = regex.map_err(|_| invalid("which is not a supported regular expression"))?;
            Ok((regex, value.as_f64().ok_or_else(|| invalid("whose value is not a number"))?))
        };
        let exceptions = settings.get::<Map<_, _>>(patterns)?.unwrap_or_default().into_iter().map(exception);
        Ok(Self { usual: settings.require(key)?, exceptions: exceptions.collect::<Result<_>>()? })
    }

    fn of(&self, module: &str) -> f64 {
        self.exceptions.iter().find(|(pattern, _)| pattern.is_match(module)).map_or(self.usual, |&(_, value)| value)
    }
}
