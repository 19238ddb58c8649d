"""An answer in Qwen3's form, and how its template writes that answer back."""

ARGUMENTS = ['{"city": "Oslo", "metric": true}', '{"city": "Tromsø", "metric": false}']
CALLS = [f'<tool_call>\n{{"name": "weather", "arguments": {a}}}\n</tool_call>' for a in ARGUMENTS]
CALLING = "<think>\nTvå städer.\n</think>\n\nI will look.\n" + "\n".join(CALLS)
RESULT = "\n<tool_response>\n4 °C\n</tool_response>"
REPLAYED = f"assistant\n{CALLING}<|im_end|>\n<|im_start|>user{RESULT}{RESULT}<|im_end|>"
CUT = CALLS[0][:-25]
