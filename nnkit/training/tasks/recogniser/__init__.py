"""What CTC and transducer training share: transcribed data, AdamW and word errors."""
