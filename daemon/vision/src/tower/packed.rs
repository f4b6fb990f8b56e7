//! The tower's weights, packed for the CPU kernels.

use kvlodge_checkpoint::{Checkpoint, Error};
use kvlodge_kernels::{Arena, Matrix, Packing};

use super::{CONNECTOR, Config, ENCODER, Result};

pub struct Packed {
    pub patches: Matrix,
    pub positions: Vec<Vec<f32>>,
    pub layers: Vec<Layer>,
    pub norm: LayerNorm,
    pub connector: Matrix,
}

pub struct Layer {
    pub attention_norm: LayerNorm,
    pub qkv: Matrix,
    pub output: Matrix,
    pub mlp_norm: LayerNorm,
    pub up: Matrix,
    pub down: Matrix,
}

pub struct LayerNorm {
    gain: Vec<f32>,
    bias: Vec<f32>,
    epsilon: f32,
}

impl Packed {
    pub fn load(config: &Config, checkpoint: &dyn Checkpoint, packing: Packing) -> Result<Self> {
        let vision = &config.vision_config;
        let hidden = vision.hidden_size;
        let inner = vision.intermediate_size;
        let patch = vision.patch_size;
        let floats = |name: String, shape: &[usize]| checkpoint.tensor(&format!("{ENCODER}.{name}"), shape)?.floats();
        // Stacks the named modules, which each have this shape and a bias.
        let linear = |parent: &str, modules: &[&str], shape: &[usize]| -> Result<Matrix> {
            let weights: Vec<_> = modules.iter().map(|module| format!("{ENCODER}.{parent}.{module}.weight")).collect();
            let mut matrix = stacked(checkpoint, &weights, shape, packing)?;
            for (index, module) in modules.iter().enumerate() {
                for (row, bias) in floats(format!("{parent}.{module}.bias"), &shape[..1])?.into_iter().enumerate() {
                    matrix.set_bias(index * shape[0] + row, bias);
                }
            }
            Ok(matrix)
        };
        let norm = |module: &str| -> Result<LayerNorm> {
            let [gain, bias] = ["weight", "bias"].map(|name| floats(format!("{module}.{name}"), &[hidden]));
            Ok(LayerNorm { gain: gain?, bias: bias?, epsilon: vision.layer_norm_eps as f32 })
        };
        let layer = |index: usize| -> Result<Layer> {
            let layer = &format!("encoder.layers.{index}");
            Ok(Layer {
                attention_norm: norm(&format!("{layer}.layer_norm1"))?,
                qkv: linear(&format!("{layer}.self_attn"), &["q_proj", "k_proj", "v_proj"], &[hidden, hidden])?,
                output: linear(layer, &["self_attn.out_proj"], &[hidden, hidden])?,
                mlp_norm: norm(&format!("{layer}.layer_norm2"))?,
                up: linear(layer, &["mlp.fc1"], &[inner, hidden])?,
                down: linear(layer, &["mlp.fc2"], &[hidden, inner])?,
            })
        };
        let positions = floats("embeddings.position_embedding.weight".into(), &[vision.num_patches(), hidden])?;
        Ok(Self {
            patches: linear("embeddings", &["patch_embedding"], &[hidden, 3, patch, patch])?,
            positions: positions.chunks(hidden).map(<[f32]>::to_vec).collect(),
            layers: (0..vision.num_hidden_layers).map(layer).collect::<Result<_>>()?,
            norm: norm("post_layernorm")?,
            connector: stacked(checkpoint, &[CONNECTOR.into()], &config.connector_shape(), packing)?,
        })
    }
}

/// Tensors of one shape, one below the other.
fn stacked(checkpoint: &dyn Checkpoint, names: &[String], shape: &[usize], packing: Packing) -> Result<Matrix> {
    let tensors = names.iter().map(|name| checkpoint.tensor(name, shape)).collect::<Result<Vec<_>, _>>()?;
    let rows = tensors[0].rows();
    let columns = tensors[0].columns();
    let whole = [tensors.len() * rows, columns];
    let mut matrix = Matrix::new(packing, whole, &Arena::new(Matrix::bytes(packing, whole))?);
    for (index, tensor) in tensors.iter().enumerate() {
        tensor.float_bands(|first, band| {
            for (row, values) in (index * rows + first..).zip(band.chunks(columns)) {
                matrix.set_row(row, values);
            }
            Ok::<_, Error>(())
        })?;
    }
    Ok(matrix)
}

impl LayerNorm {
    pub fn apply(&self, from: &[f32], to: &mut [f32]) {
        let mean = average(from, |value| value);
        let factor = (average(from, |value| (value - mean) * (value - mean)) + self.epsilon).sqrt().recip();
        for ((to, value), (gain, bias)) in to.iter_mut().zip(from).zip(self.gain.iter().zip(&self.bias)) {
            *to = (value - mean) * factor * gain + bias;
        }
    }
}

/// Keeps several sums, which the compiler turns into vector instructions.
fn average(values: &[f32], term: impl Fn(f32) -> f32) -> f32 {
    let mut sums = [0.0; 16];
    let (chunks, rest) = values.as_chunks::<16>();
    for chunk in chunks {
        sums = std::array::from_fn(|lane| sums[lane] + term(chunk[lane]));
    }
    rest.iter().map(|&value| term(value)).chain(sums).sum::<f32>() / values.len() as f32
}
