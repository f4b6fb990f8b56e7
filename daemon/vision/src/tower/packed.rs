//! The tower's weights, packed for the CPU kernels.

use candle_nn::VarBuilder;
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
    pub fn load(config: &Config, weights: &VarBuilder, packing: Packing) -> Result<Self> {
        let vision = &config.vision_config;
        let (hidden, inner, patch) = (vision.hidden_size, vision.intermediate_size, vision.patch_size);
        let encoder = weights.pp(ENCODER);
        let matrix =
            |shape| Ok::<_, std::io::Error>(Matrix::new(packing, shape, &Arena::new(Matrix::bytes(packing, shape))?));
        // Stacks the named projections, which each have this shape and a bias.
        let linear = |parent: &VarBuilder, names: &[&str], shape: &[usize]| -> Result<Matrix> {
            let mut matrix = matrix([names.len() * shape[0], shape[1..].iter().product()])?;
            for (name, first) in names.iter().zip((0..).step_by(shape[0])) {
                let rows = parent.pp(name).get(shape, "weight")?.flatten_from(1)?.to_vec2()?;
                for ((row, bias), output) in
                    rows.iter().zip(parent.pp(name).get(shape[0], "bias")?.to_vec1()?).zip(first..)
                {
                    matrix.set_row(output, row);
                    matrix.set_bias(output, bias);
                }
            }
            Ok(matrix)
        };
        let norm = |weights: VarBuilder| -> Result<LayerNorm> {
            let [gain, bias] = ["weight", "bias"].map(|name| weights.get(hidden, name)?.to_vec1());
            Ok(LayerNorm { gain: gain?, bias: bias?, epsilon: vision.layer_norm_eps as f32 })
        };
        let layer = |index: usize| -> Result<Layer> {
            let layer = encoder.pp("encoder.layers").pp(index);
            Ok(Layer {
                attention_norm: norm(layer.pp("layer_norm1"))?,
                qkv: linear(&layer.pp("self_attn"), &["q_proj", "k_proj", "v_proj"], &[hidden, hidden])?,
                output: linear(&layer, &["self_attn.out_proj"], &[hidden, hidden])?,
                mlp_norm: norm(layer.pp("layer_norm2"))?,
                up: linear(&layer, &["mlp.fc1"], &[inner, hidden])?,
                down: linear(&layer, &["mlp.fc2"], &[hidden, inner])?,
            })
        };
        let mut connector = matrix(config.connector_shape())?;
        for (output, row) in weights.get(&config.connector_shape()[..], CONNECTOR)?.to_vec2()?.iter().enumerate() {
            connector.set_row(output, row);
        }
        Ok(Self {
            patches: linear(&encoder, &["embeddings.patch_embedding"], &[hidden, 3, patch, patch])?,
            positions: encoder
                .get((vision.num_patches(), hidden), "embeddings.position_embedding.weight")?
                .to_vec2()?,
            layers: (0..vision.num_hidden_layers).map(layer).collect::<Result<_>>()?,
            norm: norm(encoder.pp("post_layernorm"))?,
            connector,
        })
    }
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
    let (mut sums, (chunks, rest)) = ([0.0; 16], values.as_chunks::<16>());
    for chunk in chunks {
        sums = std::array::from_fn(|lane| sums[lane] + term(chunk[lane]));
    }
    rest.iter().map(|&value| term(value)).chain(sums).sum::<f32>() / values.len() as f32
}
