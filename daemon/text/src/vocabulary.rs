//! The bytes that each token stands for.

use std::collections::HashMap;

use kvlodge_backend::Token;
use tokenizers::ModelWrapper;

const MAX_TOKENS: Token = 1 << 24;

pub enum Piece<'a> {
    Text(&'a str),
    Control(Token),
}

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
        let is_sentencepiece = matches!(tokenizer.get_model(), ModelWrapper::BPE(model) if model.byte_fallback);
        for (&id, token) in &added {
            // Gemma's runs of spaces are added tokens, written with SentencePiece's sign for a space.
            let has_space_signs = is_sentencepiece && !token.special;
            let text = if has_space_signs { token.content.replace('▁', " ") } else { token.content.clone() };
            bytes[id as usize] = text.into_bytes().into();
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

    /// Finds the control tokens in a call syntax's own text. Each is in angle or square brackets.
    pub fn pieces<'a>(&self, text: &'a str) -> Vec<Piece<'a>> {
        let mut pieces = Vec::new();
        let mut from = 0;
        for (start, _) in text.match_indices(['<', '[']) {
            let Some(end) = text[start..].find(['>', ']']).map(|length| start + length + 1) else { break };
            if let Some(token) = self.added(&text[start..end]).filter(|&token| start >= from && self.is_control(token))
            {
                pieces.extend([Piece::Text(&text[from..start]), Piece::Control(token)]);
                from = end;
            }
        }
        pieces.push(Piece::Text(&text[from..]));
        pieces.retain(|piece| !matches!(piece, Piece::Text("")));
        pieces
    }

    /// A token that is exactly this text.
    pub fn spelled(&self, text: &str) -> Option<Token> {
        self.iter().find(|(_, bytes)| *bytes == text.as_bytes()).map(|(token, _)| token)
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
