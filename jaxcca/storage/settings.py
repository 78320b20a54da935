from jaxcca.storage.fingerprints import describe as describe  # forwarded
