//! Lays out documents, draws charts and writes other tools' formats. Nothing here decides anything.

pub mod export;
pub mod html;
pub mod markdown;
pub mod screen;
pub mod svg;
pub mod text;
