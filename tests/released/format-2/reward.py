def vowels(solution_str):
    share = sum(letter in "aeiou" for letter in solution_str) / max(1, len(solution_str))
    return {"score": share, "acc": share > 0.2}
