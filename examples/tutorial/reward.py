def check_subject(model_text, ground_truth):
    is_short = 2 <= len(model_text.split()) <= 6
    names_order = str(ground_truth) in model_text
    return {
        "score": (is_short + names_order) / 2,
        "acc": is_short and names_order,
        "short": is_short,
    }
