from dsa_indexer.call import Call, TopKResult


def launch(call: Call, result: TopKResult) -> None:
    raise NotImplementedError
