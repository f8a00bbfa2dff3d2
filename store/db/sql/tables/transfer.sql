-- Shipped files that an import took whole. They are not read again, so calls that were
-- forgotten or pruned since do not come back.
CREATE TABLE store.merged_shipments (
    shipment VARCHAR,
    merged_at TIMESTAMPTZ
);
