//! The bytes that each token stands for.

use std::collections::HashMap;

use kvlodge_backend::Token;

const MAX_TOKENS: Token = 1 << 24;

#[derive(Clone)]
pub struct Vocabulary {
    bytes: Vec<Box<[u8]>>,
    control: Vec<bool>,
    added: HashMap<String, Token>,
    end_tokens: Vec<Token>,
}

impl Vocabulary {
    /// `file` is the tokenizer's JSON, which says how its tokens spell bytes.
    pub fn new(file: &str, tokenizer: &tokenizers::Tokenizer, end_tokens: Vec<Token>) -> Result<Self, String> {
        let json = serde_json::from_str(file).map_err(|cause| cause.to_string())?;
        let bytes = llguidance::token_bytes_from_tokenizer_json(&json)
            .map_err(|cause| format!("only byte-level and byte-fallback BPE tokenizers are supported: {cause}"))?;
        let mut bytes: Vec<Box<[u8]>> = bytes.into_iter().map(Vec::into_boxed_slice).collect();
        let added = tokenizer.get_added_tokens_decoder();
        if let Some(end) = end_tokens.iter().find(|&&end| end >= MAX_TOKENS) {
            return Err(format!("the model's `eos_token_id` {end} is outside any vocabulary"));
        }
        let size = added.keys().chain(&end_tokens).map(|&id| id as usize + 1).fold(bytes.len(), usize::max);
        bytes.resize(size, Box::default());
        let mut control = vec![false; size];
        for (&id, token) in &added {
            bytes[id as usize] = token.content.as_bytes().into();
            control[id as usize] = token.special;
        }
        let added = added.into_iter().map(|(id, token)| (token.content, id)).collect();
        Ok(Self { bytes, control, added, end_tokens })
    }

    /// Empty for a row of the model's table that no token uses.
    pub fn bytes(&self, token: Token) -> &[u8] {
        self.bytes.get(token as usize).map_or(&[], |bytes| bytes)
    }

    pub fn iter(&self) -> impl Iterator<Item = (Token, &[u8])> {
        (0..).zip(self.bytes.iter().map(|bytes| &**bytes))
    }

    /// A control token is one that the tokenizer calls special.
    pub fn is_control(&self, token: Token) -> bool {
        self.control.get(token as usize).is_some_and(|&control| control)
    }

    /// Finds a token that was added to the learned vocabulary, whether it is a control token or not.
    pub fn added(&self, text: &str) -> Option<Token> {
        self.added.get(text).copied()
    }

    /// The longest added token that `text` starts with.
    pub fn added_at_start(&self, text: &str) -> Option<Token> {
        let found = self.added.iter().filter(|(added, _)| text.starts_with(*added));
        found.max_by_key(|(added, _)| added.len()).map(|(_, &token)| token)
    }

    pub fn add_end_token(&mut self, token: Token) {
        if !self.end_tokens.contains(&token) {
            self.end_tokens.push(token);
        }
    }

    pub fn end_tokens(&self) -> &[Token] {
        &self.end_tokens
    }
}
