mod calls;
mod families;
mod grammars;
mod images;
mod streams;
mod templates;
mod tokens;
mod turns;
