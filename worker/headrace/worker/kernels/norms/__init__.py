"""RMSNorm after a product, as Gemma has it."""
